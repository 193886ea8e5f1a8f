// Works out when a schedule runs. Only systemd parses the expression.

import { usageError } from '../../engine/errors.ts';
import { exec, lastLines } from '../../host/exec.ts';

const MINUTE_MS = 60_000;
const LONGEST_GRACE_MS = 360 * MINUTE_MS;
/**
 * These schedules have no time of day, so a random delay can keep hosts that share a repository from starting together.
 */
const SPREAD_SECONDS: Record<string, number> = { hourly: 300, daily: 1800, weekly: 1800, monthly: 1800 };

export interface Calendar {
  /** The expression as systemd normalizes it, which is safe in a unit file. */
  normalized: string;
  /** The next one or two times, in milliseconds. */
  next: number[];
}

export const spreadOf = (when: string): number | undefined =>
  Object.hasOwn(SPREAD_SECONDS, when) ? SPREAD_SECONDS[when] : undefined;

export async function readCalendar(when: string, signal?: AbortSignal): Promise<Calendar> {
  // A timer uses the host's time zone, not this user's.
  const ask = (...flags: string[]) =>
    exec(['systemd-analyze', 'calendar', ...flags, '--', when], { signal, env: { TZ: undefined, LC_ALL: 'C' } });
  let answer = await ask('--iterations=2');
  // --iterations requires systemd 242 or later.
  if (answer.code !== 0) answer = await ask();
  const calendar = parseCalendar(answer.stdout);
  if (calendar?.next[0]) return calendar;
  const isCron = /^(@\w+|([\d*,/-]+ +){4}\S+)$/.test(when);
  const problem = calendar
    ? 'matches no time in the future'
    : `is not a systemd calendar expression${isCron ? ', and cron syntax is not supported' : ''}`;
  const error = usageError(
    'bad-schedule',
    `The schedule ${JSON.stringify(when)} ${problem}. Nothing was changed.`,
    "Use hourly, daily, weekly, a time such as 03:30 or 'Sun 02:00', or off. `man systemd.time` describes the syntax.",
  );
  throw Object.assign(error, { evidence: lastLines(answer.stderr, 1) || undefined });
}

export function parseCalendar(output: string): Calendar | undefined {
  const normalized = /^ *Normalized form: (.+)$/m.exec(output)?.[1];
  const next: number[] = [];
  for (const [, label = '', day, time] of output.matchAll(
    /^ *(.+?): \w{3} (\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d) \S+$/gm,
  )) {
    if (label.endsWith(' form')) continue;
    // If the host's time zone is not UTC, this line follows the line with the local time.
    if (label === '(in UTC)') next.pop();
    next.push(Date.parse(`${day}T${time}Z`));
  }
  return normalized ? { normalized, next } : undefined;
}

/**
 * The time at which the next backup is overdue: its scheduled time, plus half of the interval (at least 1 minute and at
 * most 6 hours), plus twice the duration of the last backup.
 */
export function overdueAfter({ next: [due = 0, following] }: Calendar, now: number, tookMs = 0): number {
  const interval = following ? following - due : due - now;
  return due + Math.min(Math.max(interval / 2, MINUTE_MS), LONGEST_GRACE_MS) + 2 * tookMs;
}
