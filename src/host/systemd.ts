import { RecentAnswers } from '../engine/recent-answers.ts';
import { exec } from './exec.ts';

/**
 * A timer's service sets this variable to its name, so that Slipway knows that no user is present to rerun the command.
 */
export const TIMER_VARIABLE = 'SLIPWAY_TIMER';

let recent: RecentAnswers | undefined;

/** Until the signal fires, systemd is not asked again what it has just been asked. */
export function reuseUnitPropertiesUntil(firstChange: AbortSignal): void {
  recent = new RecentAnswers(firstChange);
}

/** Reads properties of a systemd unit, with times in UTC. Properties that systemd does not report are omitted. */
export async function unitProperties(
  unit: string,
  names: string[],
  signal: AbortSignal,
): Promise<Record<string, string>> {
  const argv = ['systemctl', 'show', `--property=${names.join(',')}`, unit];
  const ask = async (): Promise<string> => (await exec(argv, { signal, env: { TZ: 'UTC' } })).stdout;
  const stdout = await (recent?.answer(argv.join(' '), ask, signal) ?? ask());
  return Object.fromEntries(stdout.split('\n').map((line) => line.split('=')));
}
