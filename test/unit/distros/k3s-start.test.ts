import { expect, test, vi } from 'vitest';
import { knownStartError, restartK3s, serverWatch } from '../../../src/distros/k3s/start.ts';
import { pollUntil } from '../../../src/engine/async.ts';

/** As users of v1.32.6 have reported it. */
const OLD_ADDRESS =
  'time="2025-07-14T19:10:32Z" level=fatal msg="Failed to start networking: unable to initialize network policy controller: error getting node subnet: failed to find interface with specified node ip"';

/** A service that has stopped once more at each look, until it has stopped `stops` times. */
const service = vi.hoisted(() => ({ looks: 0, stops: 0 }));
vi.mock('../../../src/distros/k3s/service.ts', async (original) => ({
  ...(await original()),
  stopService: async () => {},
  startService: async () => {},
  followServiceLog: async () => async () => OLD_ADDRESS,
  async serviceState() {
    const restarts = Math.min(service.looks++, service.stops);
    return { active: restarts === service.stops, restarts };
  },
}));
const { signal } = new AbortController();

test("a server that keeps stopping because of its Node's old address is given the fix", async () => {
  Object.assign(service, { looks: 0, stops: Number.POSITIVE_INFINITY });
  await expect(serverWatch.during((signal) => pollUntil(async () => false, signal), signal)).rejects.toMatchObject({
    code: 'k3s-start-failed',
    message: expect.stringContaining('address'),
    evidence: OLD_ADDRESS,
    fix: expect.stringContaining('disable-network-policy'),
  });
});

test('a worker, which has no such option, is told to join again', async () => {
  Object.assign(service, { looks: 0, stops: Number.POSITIVE_INFINITY });
  await expect(restartK3s('worker', { signal, progress() {} })).rejects.toMatchObject({
    fix: expect.stringContaining('kubectl delete node'),
  });
});

test('a server that gets the new address in time after one stop is left to start', async () => {
  Object.assign(service, { looks: 0, stops: 1 });
  await serverWatch.during((signal) => pollUntil(async () => service.looks > 2, signal), signal);
});

test.each([
  'failed to parse node taints: duplicated taints with the same key and effect',
  'Node "one" is invalid: metadata.taints[1]: Duplicate value: taints must be unique by key and effect pair',
])('a taint that is set twice is reported: %s', (line) => {
  expect(knownStartError(line)?.message).toContain('taint');
});
