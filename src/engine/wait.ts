import { setTimeout as delay } from 'node:timers/promises';

/** Asks until `look` gives something, for things that cannot be watched. The signal ends it. */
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
