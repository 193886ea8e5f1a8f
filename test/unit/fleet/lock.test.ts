import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { FleetLock } from '../../../src/fleet/lock.ts';
import { HOLDER_VARIABLE, requireNoFleetRun } from '../../../src/fleet/lock-on-host.ts';
import { exec, which } from '../../../src/host/exec.ts';

const { signal } = new AbortController();

/** A server whose shell is this machine's, with a lock file of its own. */
function server() {
  const directory = mkdtempSync(join(tmpdir(), 'fleet-lock-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  const file = join(directory, 'lock');
  let lapse: () => Promise<unknown>;
  let network = Promise.resolve();
  return {
    file,
    target: { host: 'server' },
    async exec(argv: string[], options) {
      const input = options.input.pipe(new PassThrough());
      const here = argv.map((word) => word.replaceAll('/run/slipway-fleet.lock', file));
      const session = exec(here, { ...options, input });
      lapse = () => {
        options.input.unpipe(input);
        input.end();
        return session;
      };
      const [result, link] = [await session, network];
      if (argv.includes('ours')) await link;
      return result;
    },
    /** The lock lapses on the server. The run `ours` hears of that only once the returned function is called. */
    async stall() {
      const { promise, resolve } = Promise.withResolvers<void>();
      network = promise;
      await lapse();
      return resolve;
    },
  };
}

async function taken(holder: string, ...servers) {
  const lock = new FleetLock(holder);
  onTestFinished(() => lock.release());
  for (const each of servers) await lock.take(each, signal);
  return lock;
}

describe.runIf(which('flock') && which('timeout'))("the fleet's lock", () => {
  test('is taken again after a stall, and still excludes other runs', async () => {
    const host = server();
    const lock = await taken('ours', host);
    (await host.stall())();
    expect(await lock.isHeld(signal)).toBe(true);
    await expect(taken('rival', host)).rejects.toMatchObject({
      code: 'already-running',
      message: expect.stringContaining('ours'),
    });
  });

  test('goes to one of two runs that each hold some of the hosts', { timeout: 60_000 }, async () => {
    const [one, two] = [server(), server()];
    const [first, second] = [await taken('first', one), await taken('second', two)];
    const results = await Promise.allSettled([
      first.take(two, signal),
      second.take(one, signal).finally(() => second.release()),
    ]);
    expect(results).toMatchObject([{ status: 'fulfilled' }, { reason: { code: 'already-running' } }]);
  });

  test("excludes commands on the host, except the run's own", { timeout: 60_000 }, async () => {
    const host = server();
    await requireNoFleetRun(signal, host.file);
    const lock = await taken('ours', host);
    const message = expect.stringContaining('ours');
    await expect(requireNoFleetRun(signal, host.file)).rejects.toMatchObject({ code: 'already-running', message });
    vi.stubEnv(HOLDER_VARIABLE, 'ours');
    await requireNoFleetRun(signal, host.file).finally(vi.unstubAllEnvs);
    lock.release();
    await requireNoFleetRun(signal, host.file);
  });

  test('survives the reboot of a worker', async () => {
    const [lock, worker] = [await taken('ours', server()), server()];
    await lock.take(worker, signal, 'worker');
    const resume = await worker.stall();
    rmSync(worker.file);
    resume();
    expect(await lock.isHeld(signal)).toBe(true);
  });

  test('survives a step of the clock', async () => {
    const lock = await taken('ours', server());
    vi.setSystemTime(Date.now() + 3_600_000);
    onTestFinished(() => void vi.useRealTimers());
    expect(await lock.isHeld(signal)).toBe(true);
  });

  test.for(['still has it', 'has ended'])('is lost to a run that took it meanwhile and %s', async (state) => {
    const host = server();
    const lock = await taken('ours', host);
    const resume = await host.stall();
    const isHeld = lock.isHeld(signal);
    const rival = await taken('rival', host);
    if (state === 'has ended') {
      rival.release();
      await exec(['flock', host.file, 'true']);
    }
    resume();
    expect(await isHeld).toBe(false);
    expect(lock.lost.reason).toMatchObject({ code: 'lock-lost' });
  });

  test('is lost only with the last server that has forgotten it, as one does in a reboot', async () => {
    const hosts = [server(), server()];
    const lock = await taken('ours', ...hosts);
    const held = [];
    for (const host of hosts) {
      const resume = await host.stall();
      rmSync(host.file);
      resume();
      held.push(await lock.isHeld(signal));
    }
    expect(held).toEqual([true, false]);
  });
});
