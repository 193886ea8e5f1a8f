import { count } from './check.ts';

const MINUTE_MS = 60_000;
/** Past this, machines refuse each other's tokens and new certificates. */
const LIMIT_MS = 5 * MINUTE_MS;

export const SET_EITHER_CLOCK =
  'On whichever is wrong, run `sudo timedatectl set-ntp true` and wait until it is synchronized.';

interface ClockGap {
  isTooWide: boolean;
  /** "10 minutes behind". */
  words: string;
}

/** How one clock stands to another; undefined if they agree. */
export function clockGap(aheadMs: number): ClockGap | undefined {
  const gapMs = Math.abs(aheadMs);
  if (!(gapMs >= MINUTE_MS)) return undefined;
  return { isTooWide: gapMs >= LIMIT_MS, words: `${span(gapMs)} ${aheadMs > 0 ? 'ahead of' : 'behind'}` };
}

function span(ms: number): string {
  const minutes = Math.round(ms / MINUTE_MS);
  if (minutes < 120) return count(minutes, 'minute');
  return minutes < 48 * 60 ? count(Math.round(minutes / 60), 'hour') : count(Math.round(minutes / 1440), 'day');
}
