import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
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

test('an API that falls silent is reported as such', async () => {
  const cluster = await clusterThat(() => {});
  await expect(cluster.readWithin(100, never, readMap)).rejects.toMatchObject({ code: 'cluster-unreachable' });
});

test('answers are reused only until the first change', async () => {
  let asked = 0;
  const kube = await (await clusterThat((response) => response.end(JSON.stringify({ asked: ++asked })))).kube(never);
  const changing = new AbortController();
  kube.connection.reuseAnswersUntil(changing.signal);
  expect([await readMap(kube), await readMap(kube)]).toEqual([{ asked: 1 }, { asked: 1 }]);
  changing.abort();
  expect([await readMap(kube), await readMap(kube)]).toEqual([{ asked: 2 }, { asked: 3 }]);
});
