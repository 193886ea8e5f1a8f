import { exec } from './exec.ts';

/** A timer's service names itself in this, since nobody is there to run the command again. */
export const TIMER_VARIABLE = 'SLIPWAY_TIMER';

/** What systemd says of a unit, with times in UTC. A property that it does not give is left out. */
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
