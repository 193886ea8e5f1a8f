import { exec } from './exec.ts';

/**
 * A timer's service sets this variable to its name, so that Slipway knows that no user is present to rerun the command.
 */
export const TIMER_VARIABLE = 'SLIPWAY_TIMER';

/** Reads properties of a systemd unit, with times in UTC. Properties that systemd does not report are omitted. */
export async function unitProperties(
  unit: string,
  names: string[],
  signal: AbortSignal,
): Promise<Record<string, string>> {
  const { stdout } = await exec(['systemctl', 'show', `--property=${names.join(',')}`, unit], {
    signal,
    env: { TZ: 'UTC' },
  });
  return Object.fromEntries(stdout.split('\n').map((line) => line.split('=')));
}
