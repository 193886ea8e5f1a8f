import { type Capacity, checkSize } from '../../addons/monitoring/sizes.ts';
import { wantsMonitoring } from '../../addons/plan.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import type { Step } from '../../engine/step.ts';
import { nodesVm } from '../../preflight/check.ts';
import { checkCluster } from '../../preflight/cluster.ts';
import type { Target } from '../../target/target.ts';
import type { Session } from '../session.ts';

export interface Checked {
  findings: Finding[];
  fixes: Step[];
}

/** The host's checks for a cluster that runs here, and the cluster's own for any other. */
export async function checkTarget(
  session: Session,
  { cluster, local, settings }: Target,
  online: boolean,
): Promise<Checked> {
  const monitoring = wantsMonitoring(settings, cluster.capabilities);
  if (!local) return { findings: await checkCluster(cluster, settings, session.signal), fixes: [] };
  const { checkHost } = await import('../../preflight/host.ts');
  const { distro, site, state } = local;
  const subject = {
    ...site,
    settings: { ...settings, online },
    type: distro.type,
    present: state !== 'absent',
    // A host that is too small goes without monitoring, so it needs no room for it.
    monitoring: monitoring && checkSize(settings, hostCapacity(local), false).go,
  };
  return checkHost({ ...subject, role: 'server' }, session.signal);
}

/** What a cluster on this host will have. A container cluster has only its runtime's, which on a Mac is a VM's. */
export function hostCapacity({ distro, site: { facts } }: NonNullable<Target['local']>): Capacity {
  const vm = nodesVm(distro.type, facts);
  return { cpus: vm?.cpus ?? facts.cpus, memoryMb: vm?.memoryMb ?? facts.memoryMb };
}

/** The fixes that may be applied: a host is not changed unless someone has seen them, or said --yes. */
export function permittedFixes(session: Session, { fixes }: Checked): Step[] {
  return session.settings.yes || session.settings.dryRun || session.interactive ? fixes : [];
}

/** Throws if a failure is left that none of `fixes` mends. */
export function requirePassed(
  { findings, fixes: offered }: Checked,
  fixes: Step[],
  howToFix = 'give --yes',
  fixesApplied = false,
): void {
  const mends = (steps: Step[], { id }: Finding): boolean => steps.some((step) => step.id === `fix.${id}`);
  const failed = findings.filter((finding) => finding.level === 'fail' && !mends(fixes, finding));
  if (failed.length === 0) return;
  const ids = failed.map(({ id }) => id).join(', ');
  const changes = fixesApplied ? 'The fixes for the other findings were applied.' : 'Nothing was changed.';
  throw new SlipwayError(
    'preflight-failed',
    `${failed.length === 1 ? 'A check' : `${failed.length} checks`} failed: ${ids}. ${changes}`,
    {
      fix: failed.every((finding) => mends(offered, finding))
        ? `Slipway can mend this itself: ${howToFix}.`
        : 'Do what each failure says, or waive it with --skip-check ID, then run the same command.',
    },
  );
}
