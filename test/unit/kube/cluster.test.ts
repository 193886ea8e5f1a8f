import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Cluster } from '../../../src/kube/cluster.ts';
import { CONFIG_MAPS } from '../../../src/kube/objects.ts';

const never = new AbortController().signal;

/** A cluster whose API has kube-system, and leaves every other answer to `respond`. */
async function clusterThat(respond) {
  const server = createServer((request, response) =>
    request.url === '/api/v1/namespaces/kube-system' ? response.end('{"metadata":{"uid":"1"}}') : respond(response),
  );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const directory = mkdtempSync(join(tmpdir(), 'slipway-kube-'));
  onTestFinished(() => {
    server.closeAllConnections();
    rmSync(directory, { recursive: true });
  });
  const cluster = { server: `http://127.0.0.1:${server.address().port}`, 'insecure-skip-tls-verify': true };
  const config = {
    clusters: [{ name: 'one', cluster }],
    users: [{ name: 'one', user: {} }],
    contexts: [{ name: 'one', context: { cluster: 'one', user: 'one' } }],
    'current-context': 'one',
  };
  writeFileSync(join(directory, 'config'), JSON.stringify(config));
  return new Cluster('existing', { files: [join(directory, 'config')] }, {});
}

const readMap = (kube) => kube.get(CONFIG_MAPS, 'map', 'default');

test('an API that is still starting at the deadline is reported with what it said', async () => {
  const cluster = await clusterThat((response) => response.writeHead(503).end('{"message":"apiserver not ready"}'));
  await cluster.uid();
  await expect(cluster.readWithin(3_000, never, readMap)).rejects.toMatchObject({
    code: 'cluster-unreachable',
    evidence: 'apiserver not ready',
  });
});

test('an API that stops responding is reported as such', async () => {
  const cluster = await clusterThat(() => {});
  await expect(cluster.readWithin(100, never, readMap)).rejects.toMatchObject({ code: 'cluster-unreachable' });
});

test('responses are reused only until the first change', async () => {
  let asked = 0;
  const kube = await (await clusterThat((response) => response.end(JSON.stringify({ asked: ++asked })))).kube(never);
  const changing = new AbortController();
  kube.connection.reuseAnswersUntil(changing.signal);
  expect([await readMap(kube), await readMap(kube)]).toEqual([{ asked: 1 }, { asked: 1 }]);
  changing.abort();
  expect([await readMap(kube), await readMap(kube)]).toEqual([{ asked: 2 }, { asked: 3 }]);
});

test.each([200, 404])('reads at the same time and soon after share one request that gets %i', async (status) => {
  let asked = 0;
  const kube = await (await clusterThat((response) => response.writeHead(status).end(`${++asked}`))).kube(never);
  kube.connection.reuseAnswersUntil(never);
  const answers = [...(await Promise.all([readMap(kube), readMap(kube)])), await readMap(kube)];
  expect([asked, answers]).toEqual([1, Array(3).fill(status === 200 ? 1 : undefined)]);
});

test('a refusal is not reused', async () => {
  let asked = 0;
  const kube = await (await clusterThat((response) => response.writeHead(asked++ ? 200 : 403).end('1'))).kube(never);
  kube.connection.reuseAnswersUntil(never);
  await expect(readMap(kube)).rejects.toMatchObject({ status: 403 });
  expect(await readMap(kube)).toBe(1);
});

test('each caller of a shared read is stopped only by its own signal', async () => {
  let asked = 0;
  const kube = await (await clusterThat((response) => asked++ && response.end('1'))).kube(never);
  kube.connection.reuseAnswersUntil(never);
  const [first, second] = [new AbortController(), new AbortController()];
  const reads = [first.signal, second.signal, never].map((signal) => readMap(kube.until(signal)).catch(String));
  await vi.waitUntil(() => asked > 0);
  second.abort('second');
  expect(await reads[1]).toBe('second');
  first.abort('first');
  expect(await Promise.all(reads)).toEqual(['first', 'second', 1]);
});
