import { setTimeout as pause } from 'node:timers/promises';

type Falsy = false | 0 | '' | null | undefined;

/** Resolves to the condition's first truthy value. A condition that throws is treated as not yet met. */
export async function waitFor<T>(
  condition: () => T | Promise<T>,
  { what = String(condition), timeoutMs = 240_000 } = {},
): Promise<Exclude<T, Falsy>> {
  const deadline = Date.now() + timeoutMs;
  let cause: unknown;
  for (let delay = 25; Date.now() < deadline; delay = Math.min(delay * 1.5, 1000)) {
    try {
      const value = await condition();
      if (value) return value as Exclude<T, Falsy>;
    } catch (error) {
      cause = error;
    }
    await pause(delay);
  }
  throw new Error(`Gave up waiting for ${what}`, { cause });
}
