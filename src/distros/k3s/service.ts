import { dirname } from 'node:path';
import type { Receipt } from '../../engine/receipt.ts';
import { exec, lastLines, run } from '../../host/exec.ts';
import { exists, readText, syncPath } from '../../host/files.ts';
import { flushFileSystems } from '../../host/move.ts';
import { unitProperties } from '../../host/systemd.ts';
import { installedRole, type Role, serviceFile, serviceName, usesOpenRc } from './layout.ts';

const LOG_LINES = 400;

interface ServiceState {
  /** Under systemd, this means that k3s has reported that it is ready. */
  active: boolean;
  /** Its main process, while it has one. */
  pid?: number;
  restarts: number;
  /** When its last process started, with a precision of one second. Only systemd reports this. */
  startedAt?: number;
}

export async function serviceState(role: Role, signal: AbortSignal): Promise<ServiceState> {
  if (usesOpenRc()) {
    return { active: (await exec(['rc-service', serviceName(role), 'status'], { signal })).code === 0, restarts: 0 };
  }
  const shown = await unitProperties(
    serviceName(role),
    ['ActiveState', 'NRestarts', 'MainPID', 'ExecMainStartTimestamp'],
    signal,
  );
  return {
    active: shown.ActiveState === 'active',
    pid: Number(shown.MainPID) || undefined,
    restarts: Number(shown.NRestarts) || 0,
    startedAt: Date.parse(shown.ExecMainStartTimestamp?.replace(/^\w+ (\S+) (\S+) UTC$/, '$1T$2Z') ?? '') || undefined,
  };
}

export async function stopService(role: Role, signal: AbortSignal): Promise<void> {
  await run(usesOpenRc() ? ['rc-service', serviceName(role), 'stop'] : ['systemctl', 'stop', serviceName(role)], {
    signal,
  });
}

/** Returns immediately, because the unit has no start timeout and a blocking start could wait forever. */
export async function startService(role: Role, signal: AbortSignal): Promise<void> {
  const name = serviceName(role);
  // The restart count survives a stop, so a crash loop that has been fixed would still look like a crash loop.
  if (!usesOpenRc()) await exec(['systemctl', 'reset-failed', name], { signal });
  await run(usesOpenRc() ? ['rc-service', name, 'start'] : ['systemctl', 'start', '--no-block', name], { signal });
}

const HELD_AT_BOOT = { kind: 'held-at-boot', id: 'k3s', scope: 'cluster' } as const;

export const isHeldAtBoot = (receipt: Receipt): boolean => !!receipt.find(HELD_AT_BOOT.kind, HELD_AT_BOOT.id);

export async function startsAtBoot(role: Role, signal: AbortSignal): Promise<boolean> {
  const name = serviceName(role);
  return usesOpenRc()
    ? exists(`/etc/runlevels/default/${name}`)
    : (await unitProperties(name, ['UnitFileState'], signal)).UnitFileState === 'enabled';
}

/**
 * Disables k3s at boot while its data is being moved, or after a stop. Slipway enables it again when it next starts
 * k3s.
 */
export async function holdAtBoot(receipt: Receipt, signal: AbortSignal): Promise<void> {
  const role = installedRole();
  if (!role || !(await startsAtBoot(role, signal))) return;
  await receipt.record(HELD_AT_BOOT);
  await syncPath(dirname(receipt.where));
  await setAtBoot(role, false, signal);
}

export async function releaseAtBoot(receipt: Receipt, role: Role, signal: AbortSignal): Promise<void> {
  if (!isHeldAtBoot(receipt)) return;
  await setAtBoot(role, true, signal);
  await receipt.forget(HELD_AT_BOOT.kind, HELD_AT_BOOT.id);
}

async function setAtBoot(role: Role, starts: boolean, signal: AbortSignal): Promise<void> {
  const name = serviceName(role);
  const argv = usesOpenRc()
    ? ['rc-update', starts ? 'add' : 'del', name, 'default']
    : ['systemctl', starts ? 'enable' : 'disable', name];
  await run(argv, { signal });
  await flushFileSystems([serviceFile(role)], signal);
}

/** Returns a function that gives what the service has logged since this call, or under systemd since `from`. */
export async function followServiceLog(
  role: Role,
  from = Date.now(),
): Promise<(signal?: AbortSignal) => Promise<string>> {
  if (usesOpenRc()) {
    const file = `/var/log/${serviceName(role)}.log`;
    const before = (await readText(file))?.length ?? 0;
    return async () => lastLines((await readText(file))?.slice(before) ?? '', LOG_LINES);
  }
  const since = `--since=@${(from / 1000).toFixed(3)}`;
  const argv = ['journalctl', '--unit', serviceName(role), since, '--output=cat', '--no-pager', '--quiet'];
  return async (signal) => lastLines((await exec(argv, { signal })).stdout, LOG_LINES);
}

export function logCommand(role: Role): string {
  return usesOpenRc() ? `tail /var/log/${serviceName(role)}.log` : `journalctl -u ${serviceName(role)}`;
}
