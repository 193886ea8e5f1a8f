import { backupFindings } from '../backup/schedule/outcome.ts';
import { certificateFindings } from '../distros/k3s/certificates/findings.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { configStatus } from '../distros/k3s/option-checks.ts';
import { isHeldAtBoot, startsAtBoot } from '../distros/k3s/service.ts';
import { type Finding, warn } from '../engine/findings.ts';
import { k3sSite, type Target } from '../target/target.ts';

/** What `status` reads from a k3s host itself, on a server or a worker. k3s may be stopped, or its API down. */
export async function k3sHostFindings(target: Target, signal: AbortSignal): Promise<Finding[]> {
  const site = k3sSite(target);
  if (!site) return [];
  const role = installedRole() ?? 'server';
  const parts = await Promise.all([
    configStatus(site, target.previous, signal),
    certificateFindings(site, role, signal),
    backupFindings(signal),
  ]);
  const isHeld = target.local?.state === 'running' && isHeldAtBoot(site.receipt) && !(await startsAtBoot(role, signal));
  const message = 'k3s was started manually after Slipway stopped it, and will not start after a reboot.';
  return [...parts.flat(), ...(isHeld ? [warn('k3s.boot', message, 'Run `slipway start`.')] : [])];
}
