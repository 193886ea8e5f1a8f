import { afterAll, beforeAll, beforeEach } from 'vitest';
import { labUnavailable } from './availability.ts';
import { type Lab, startLab } from './lab.ts';

/**
 * One lab for the enclosing file or `describe`, usable in its hooks and tests. Where no lab can run, the tests are
 * skipped; a `beforeAll` would still run there, so put such work in `setUp`, or use `describe.skipIf(labUnavailable())`.
 */
export function useLab(setUp?: (lab: Lab) => Promise<unknown>) {
  const unavailable = labUnavailable();
  let lab: Lab | undefined;
  beforeAll(async () => {
    if (unavailable) return;
    lab = await startLab();
    await setUp?.(lab);
  });
  beforeEach((context) => context.skip(Boolean(unavailable), unavailable));
  afterAll(() => lab?.close());

  return new Proxy({} as Lab, {
    get(_, key: keyof Lab) {
      if (!lab) throw new Error(unavailable ?? 'The lab exists only inside hooks and tests');
      return lab[key];
    },
  });
}

/** Whether the exhaustive cases run too. */
export const fullRun = process.env.SLIPWAY_TEST_FULL === '1';
