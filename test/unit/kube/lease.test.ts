import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Cluster } from '../../../src/kube/cluster.ts';

const never = new AbortController().signal;
const MAP = { apiVersion: 'v1', kind: 'ConfigMap', metadata: { name: 'map', namespace: 'default' } };

/** A cluster that this run holds, on an API that keeps one Lease and counts all other writes. */
async function heldCluster() {
  const api = { lease: undefined, writes: 0, isDown: false };
  const answer = (method: string, url: string, body) => {
    if (api.isDown) return 503;
    if (!url.includes('/leases')) api.writes += Number(method !== 'GET');
    else if (method === 'POST') api.lease = body;
    else if (!api.lease) return 404;
    else if (method === 'DELETE') api.lease = undefined;
    else if (method === 'PATCH' && body[0].value !== api.lease.spec.holderIdentity) return 422;
    return 200;
  };
  const server = createServer(async (request, response) => {
    const status = answer(request.method, request.url, JSON.parse((await text(request)) || '{}'));
    response.writeHead(status).end('{"metadata":{"uid":"1","resourceVersion":"1"}}');
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const directory = mkdtempSync(join(tmpdir(), 'slipway-lease-'));
  const address = { server: `http://127.0.0.1:${server.address().port}`, 'insecure-skip-tls-verify': true };
  const config = {
    clusters: [{ name: 'one', cluster: address }],
    users: [{ name: 'one', user: {} }],
    contexts: [{ name: 'one', context: { cluster: 'one', user: 'one' } }],
    'current-context': 'one',
  };
  writeFileSync(join(directory, 'config'), JSON.stringify(config));
  const cluster = new Cluster('existing', { files: [join(directory, 'config')] }, {});
  onTestFinished(async () => {
    vi.restoreAllMocks();
    await cluster.release();
    server.closeAllConnections();
    rmSync(directory, { recursive: true });
  });
  const kube = await cluster.kube(never);
  await cluster.guard(never, 'install');
  return { api, cluster, kube };
}

const sleepForAMinute = () => vi.spyOn(Date, 'now').mockReturnValue(Date.now() + 60_000);
const RIVAL = { spec: { holderIdentity: 'elsewhere/1' } };
const LOST = { code: 'lock-lost' };

test.each([
  ['holds the Lease', RIVAL],
  ['has come and gone', undefined],
])('after a sleep, nothing is written and no step starts if another run %s', async (_, lease) => {
  const { api, cluster, kube } = await heldCluster();
  sleepForAMinute();
  api.lease = lease;
  await expect(kube.apply(MAP)).rejects.toMatchObject(LOST);
  await expect(cluster.guard(never, 'install')).rejects.toMatchObject(LOST);
  expect(api.writes).toBe(0);
});

test('a run that only waits learns of the loss too', async () => {
  const { api, cluster } = await heldCluster();
  api.lease = RIVAL;
  await once(cluster.leaseLost, 'abort');
  expect(cluster.leaseLost.reason).toMatchObject(LOST);
});

test('a long restart of the API server fails no run that nobody displaced', async () => {
  const { api, cluster, kube } = await heldCluster();
  api.isDown = true;
  sleepForAMinute();
  await cluster.guard(never, 'install');
  api.isDown = false;
  await kube.apply(MAP);
  await cluster.release();
  expect(api).toMatchObject({ writes: 1, lease: undefined });
});

test("release leaves another run's Lease", async () => {
  const { api, cluster } = await heldCluster();
  api.lease = RIVAL;
  await cluster.release();
  expect(api.lease).toBe(RIVAL);
});
