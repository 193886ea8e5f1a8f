import { expect, test } from 'vitest';
import { JUMPSTARTER } from '../../../src/apps/catalog/jumpstarter/jumpstarter.ts';
import { blockerOf, operatorParts } from '../../../src/apps/catalog/jumpstarter/operator.ts';
import { KLEYM } from '../../../src/apps/catalog/kleym.ts';
import { artifacts } from '../../../src/apps/framework/artifacts.ts';
import { waitForProbe } from '../../../src/apps/framework/parts/wait.ts';
import { readManifest } from '../../../src/apps/framework/sources.ts';
import { removeEntries } from '../../../src/apps/framework/uninstall.ts';
import { imagesIn } from '../../../src/kube/images.ts';

const NAMES = { name: 'jumpstarter', namespace: 'lab' };
const CONDITIONS = [
  'CertManagerAvailable',
  'IssuerReady',
  'ControllerCertificateReady',
  'RouterCertificatesReady',
  'ControllerDeploymentReady',
  'RouterDeploymentsReady',
];
const resource = (conditions: object[]) => ({ metadata: { generation: 2 }, status: { conditions } });

test.for(CONDITIONS)("at the deadline, Jumpstarter's first false condition is the error: %s", async (first) => {
  const conditions = [...CONDITIONS, 'Ready'].map((type, index) => ({
    type,
    status: index < CONDITIONS.indexOf(first) ? 'True' : 'False',
    message: `about ${type}`,
  }));
  const deadline = new AbortController();
  const waiting = waitForProbe(async () => blockerOf(resource(conditions), NAMES), {
    signal: deadline.signal,
    progress: () => deadline.abort(),
  });
  await expect(waiting).rejects.toMatchObject({
    code: 'jumpstarter-not-ready',
    message: expect.stringContaining(first),
    evidence: `about ${first}`,
  });
});

test('a Ready condition for an earlier generation of the resource is ignored', () => {
  const ready = (observedGeneration: number) => resource([{ type: 'Ready', status: 'True', observedGeneration }]);
  expect(blockerOf(ready(1), NAMES)).toBeDefined();
  expect(blockerOf(ready(2), NAMES)).toBeUndefined();
});

test.for([
  ['a: [', 'not valid YAML at line 1'],
  ['Not Found', 'without apiVersion, kind or metadata.name'],
  ['# nothing', 'contains no objects'],
  ['a: b\n---\nstringData: {p: *hunter2}', 'line 3 that begins with * and'],
  ['p: !hunter2', 'begins with ! and'],
  ['p: &hunter2', 'begins with & and'],
])('a file that is not a manifest is refused: %s', ([text, problem]) => {
  expect(() => readManifest(text, 'x')).toThrow(problem);
});

test('an app lists what it downloads with no cluster and no network', () => {
  const kleym = artifacts(
    KLEYM,
    { trustDomain: 'example.org', ref: 'v0.9.0', serviceMonitor: true },
    { withPrerequisites: true },
  );
  expect(kleym.manifests.map(({ url }) => url.split('/').slice(-2).join('/'))).toEqual([
    'v1.5.0/manifests.yaml',
    'archive/v0.9.0.tar.gz',
  ]);
  expect([kleym.charts.map(({ name }) => name), kleym.tools]).toEqual([
    ['spire-crds', 'spire'],
    ['helm', 'kubectl'],
  ]);

  const { sources } = artifacts(
    JUMPSTARTER,
    { baseDomain: 'example.com', version: 'v0.8.1' },
    { withPrerequisites: false },
  );
  expect(imagesIn(sources.flatMap(({ objects }) => objects ?? []))).toEqual([
    'quay.io/jumpstarter-dev/jumpstarter-controller:0.8.1',
  ]);
});

test("at the deadline, OLM's own reason is the evidence", async () => {
  const deadline = new AbortController();
  const parts = operatorParts({ operator: 'olm', olmNamespace: 'operators', olmCatalog: 'olm/community' });
  const kube = { read: async () => ({ status: { conditions: [{ status: 'True', message: 'no such package' }] } }) };
  const waiting = parts.at(-1).apply({ kube, signal: deadline.signal, progress: () => deadline.abort() });
  await expect(waiting).rejects.toMatchObject({ code: 'jumpstarter-olm', evidence: 'no such package' });
});

test('a removal that runs out of time names the finalizer', async () => {
  const entry = { part: 'a', apiVersion: 'v1', kind: 'ConfigMap', name: 'held', namespace: 'lab' };
  const metadata = { name: 'held', labels: { 'slipway/app': 'demo' }, finalizers: ['example.com/hold'] };
  const kube = {
    read: async () => ({ ...entry, metadata }),
    remove: () => Promise.reject(new Error('aborted')),
    until: () => kube,
  };
  const installation = { cluster: { kube: async () => kube }, record: { owner: 'demo' } };
  await expect(
    removeEntries([entry], installation, { signal: AbortSignal.abort(), progress() {} }),
  ).rejects.toMatchObject({
    code: 'app-removal-blocked',
    evidence: expect.stringContaining('example.com/hold'),
  });
});
