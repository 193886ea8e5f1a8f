import { setTimeout as delay } from 'node:timers/promises';
import { messageOf, SlipwayError } from './errors.ts';
import type { Activity } from './plan.ts';

/** This is much shorter than the time that the runner allows a stopped step. */
const EXPLAIN_MS = 2_000;

type Explanation = (signal: AbortSignal) => Promise<string | undefined> | string | undefined;

/** A wait that was aborted. The code that set the deadline calls `explain` to learn what blocked it. */
class Stalled extends Error {
  constructor(
    readonly explain: Explanation,
    cause: unknown,
  ) {
    super(messageOf(cause), { cause });
  }
}

/** If the signal aborts this wait, `explain` provides the evidence for the timeout. */
export function explained<T>(wait: Promise<T>, signal: AbortSignal | undefined, explain: Explanation): Promise<T> {
  return wait.catch((error) => {
    const hasAccount = error instanceof SlipwayError || error instanceof Stalled;
    throw signal?.aborted && !hasAccount ? new Stalled(explain, error) : error;
  });
}

/** The error for work that timed out with `cause`. Its evidence is the last progress text, and what blocked the wait. */
export async function timedOut(message: string, progress: string | undefined, cause: unknown): Promise<SlipwayError> {
  const ask = async () => (cause instanceof Stalled ? cause.explain(withTimeout(EXPLAIN_MS)) : undefined);
  const blockers = await ask().catch(() => undefined);
  return new SlipwayError('timed-out', message, {
    evidence: [progress, blockers].filter(Boolean).join('\n') || undefined,
    fix: 'Fix what the step was waiting for, or allow more time with --timeout, then run the same command.',
  });
}

/** Polls until `look` returns a value or the signal aborts. It is for things that cannot be watched. */
export async function pollUntil<T>(
  look: () => Promise<T | undefined | false>,
  signal: AbortSignal,
  everyMs = 200,
): Promise<T> {
  for (;;) {
    const found = await look();
    if (found !== undefined && found !== false) return found;
    await delay(everyMs, undefined, { signal });
  }
}

/** The signal, with a deadline of its own added. */
export function withTimeout(ms: number, signal?: AbortSignal): AbortSignal {
  return signal ? AbortSignal.any([signal, AbortSignal.timeout(ms)]) : AbortSignal.timeout(ms);
}

/**
 * Runs `work` for `ms`, or else for as long as `activity` lasts. Running out of time is the error `timed-out`,
 * unless the work ends with a SlipwayError of its own.
 */
export async function withDeadline<A extends Activity, T>(
  activity: A,
  { ms, message }: { ms?: number; message: string },
  work: (activity: A) => Promise<T>,
): Promise<T> {
  const signal = ms === undefined ? activity.signal : withTimeout(ms, activity.signal);
  let evidence: string | undefined;
  const progress: Activity['progress'] = (text, detail) => {
    evidence = text;
    activity.progress(text, detail);
  };
  try {
    return await work({ ...activity, signal, progress });
  } catch (error) {
    const isLate = signal.aborted && (ms === undefined || !activity.signal.aborted);
    if (!isLate || error instanceof SlipwayError) throw error;
    throw await timedOut(message, evidence, error);
  }
}

/** Runs `work` until it ends or `watch` throws, and returns once both have stopped. */
export async function whileWatching(
  signal: AbortSignal,
  work: (signal: AbortSignal) => Promise<unknown>,
  watch: (signal: AbortSignal) => Promise<unknown>,
): Promise<void> {
  const ended = new AbortController();
  const both = [work, watch].map((start) => start(AbortSignal.any([signal, ended.signal])));
  try {
    await Promise.race(both);
  } finally {
    ended.abort();
    await Promise.allSettled(both);
  }
}

/** Runs `work` at the first call and shares its result. A failure is not cached, so a later call tries again. */
export function once<Arguments extends unknown[], Result>(
  work: (...args: Arguments) => Promise<Result>,
): (...args: Arguments) => Promise<Result> {
  let result: Promise<Result> | undefined;
  return (...args) => {
    result ??= work(...args).catch((error) => {
      result = undefined;
      throw error;
    });
    return result;
  };
}
