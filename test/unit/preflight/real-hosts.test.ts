import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { checkTarget } from '../../../src/actions/install-checks.ts';
import { completeSettings } from '../../../src/distros/complete.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { Cluster } from '../../../src/kube/cluster.ts';
import { accessFailure } from '../../../src/preflight/cluster.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { docker, server } from './hosts.ts';
import { factsOf } from './machine.ts';

test("a runtime's memory is never overstated, since minikube is given all of it", async () => {
  const { runtime } = await factsOf(server, docker({ MemTotal: 7838.75 * 2 ** 20 }));
  expect(runtime.memoryMb).toBe(7838);
});

test.each([
  [960, 'pass'],
  [7900, 'fail'],
])('with %d MB of memory, and so without or with monitoring, 5 GB of disk is a %s', async (memoryMb, level) => {
  const facts = await factsOf(server, { memoryMb, disks: { '*': [7, 5] } });
  const settings = completeSettings('k3s', resolveSettings(), facts);
  const distro = { type: 'k3s', kubeconfigPath: () => '/etc/rancher/k3s/k3s.yaml' };
  const local = { distro, site: { facts, settings, receipt: Receipt.unsaved() }, state: 'absent' };
  const target = { cluster: { capabilities: { ours: true } }, settings, local };
  const { findings } = await checkTarget({ signal: new AbortController().signal }, target, false);
  expect(findings.find(({ id }) => id === 'disk.space').level).toBe(level);
});

test.each([
  [401, 'cluster.reachable'],
  [403, 'cluster.rights'],
])('a cluster that responds with %d for kube-system fails %s', async (code, id) => {
  const api = createServer((_, response) => {
    response.writeHead(code, { 'content-type': 'application/json' });
    response.end(JSON.stringify({ kind: 'Status', code, message: 'not for you' }));
  }).listen(0, '127.0.0.1');
  await once(api, 'listening');
  const directory = await mkdtemp(join(tmpdir(), 'slipway-'));
  onTestFinished(async () => {
    api.close();
    await rm(directory, { recursive: true });
  });
  const cluster = { server: `http://127.0.0.1:${api.address().port}`, 'insecure-skip-tls-verify': true };
  const kubeconfig = {
    clusters: [{ name: 'a', cluster }],
    users: [{ name: 'a', user: { token: 'some-token' } }],
    contexts: [{ name: 'a', context: { cluster: 'a', user: 'a' } }],
    'current-context': 'a',
  };
  await writeFile(join(directory, 'config'), JSON.stringify(kubeconfig));
  const error = await new Cluster('existing', { files: [join(directory, 'config')] }, {})
    .uid()
    .catch((thrown) => thrown);
  expect(accessFailure(error)).toMatchObject({ id, level: 'fail', fix: expect.stringMatching(/\w/) });
  expect(accessFailure(new Error('something else'))).toBeUndefined();
});
