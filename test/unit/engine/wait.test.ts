import { expect, test } from 'vitest';
import { pollUntil, withDeadline } from '../../../src/engine/async.ts';
import { SlipwayError } from '../../../src/engine/errors.ts';
import type { Activity } from '../../../src/engine/plan.ts';

const message = 'It took too long.';
const activity = (signal = new AbortController().signal): Activity => ({ signal, progress() {}, warn() {} });

function hang({ progress, signal }: Activity): Promise<never> {
  progress('first');
  progress('last');
  return pollUntil<never>(async () => undefined, signal);
}

test('a deadline gives the last progress as its evidence', async () => {
  const late = { code: 'timed-out', message, evidence: 'last' };
  await expect(withDeadline(activity(), { ms: 5, message }, hang)).rejects.toMatchObject(late);
  await expect(withDeadline(activity(AbortSignal.timeout(5)), { message }, hang)).rejects.toMatchObject(late);
});

test('being stopped from outside is not mistaken for the deadline', async () => {
  const stopped = withDeadline(activity(AbortSignal.timeout(5)), { ms: 60_000, message }, hang);
  await expect(stopped).rejects.toMatchObject({ name: 'AbortError' });
});

test("the work's own account of why it is late is kept", async () => {
  const own = new SlipwayError('app-not-ready', 'The pod is pending.', { fix: 'Add a node.' });
  const work = (within: Activity) => hang(within).catch(() => Promise.reject(own));
  await expect(withDeadline(activity(), { ms: 5, message }, work)).rejects.toBe(own);
});
