import { afterEach, expect, test, vi } from 'vitest';
import { verifyNode } from '../../../src/distros/k3s/join/verify-node.ts';
import { withDeadline } from '../../../src/engine/async.ts';
import { ensureNamespace } from '../../../src/kube/apply.ts';
import { nodeState, stuckNamespace } from '../../../src/kube/blockers.ts';
import { ApiError } from '../../../src/kube/connection.ts';
import { PODS } from '../../../src/kube/objects.ts';
import { waitFor, waitUntilGone } from '../../../src/kube/watch.ts';
import { WorkloadWatcher } from '../../../src/kube/workload-trouble.ts';
import { checkNodes } from '../../../src/preflight/nodes.ts';

/** A cluster in which nothing changes. `refusal` is its answer to any write. */
function still(objects: object[], refusal?: string, signal?: AbortSignal) {
  const list = async ({ kind }) => objects.filter((each) => each.kind === kind);
  return {
    signal,
    list,
    until: (next: AbortSignal) => still(objects, refusal, next),
    get: async (resource, name) => (await list(resource)).find(({ metadata }) => metadata.name === name),
    snapshot: async (resource) => ({ items: await list(resource) }),
    pathOf: async () => undefined,
    request: async ({ method }) =>
      method && refusal ? Promise.reject(new ApiError(403, refusal, method)) : { groups: [] },
  };
}

const make = (kind: string, name: string, metadata = {}, fields = {}) => ({
  kind,
  metadata: { name, uid: name, ...metadata },
  ...fields,
});
const having = (type: string, status: string, message: string, reason?: string) => ({
  status: { conditions: [{ type, status, message, reason }] },
});
const DELETED = { deletionTimestamp: '2026-01-01T00:00:00Z' };

const evidenceOf = (objects: object[], wait) =>
  withDeadline(
    { signal: new AbortController().signal, progress() {}, warn() {} },
    { ms: 50, message: 'Late.' },
    ({ signal }) => wait(still(objects, undefined, signal)),
  ).catch(({ code, evidence }) => `${code}: ${evidence}`);

afterEach(() => void vi.useRealTimers());

test('a wait that times out names the finalizer, the dead node and the last warning', async () => {
  const pod = make('Pod', 'old', { ...DELETED, finalizers: ['example.com/hold'] }, { spec: { nodeName: 'pi' } });
  const node = make('Node', 'pi', {}, having('Ready', 'Unknown', 'Kubelet stopped posting node status.'));
  const event = make('Event', 'one', {}, { message: 'error killing pod' });
  expect(await evidenceOf([pod, node, event], (kube) => waitUntilGone(kube, pod))).toMatch(
    /^timed-out: Pod old: .*example.com\/hold.*node pi.*Kubelet stopped.*error killing pod/,
  );
});

test('a PVC that is not deleted names the pod that uses it', async () => {
  const claim = make('PersistentVolumeClaim', 'data', { ...DELETED, finalizers: ['kubernetes.io/pvc-protection'] });
  const pod = make('Pod', 'debug', {}, { spec: { volumes: [{ persistentVolumeClaim: { claimName: 'data' } }] } });
  expect(await evidenceOf([claim, pod], (kube) => waitUntilGone(kube, claim))).toContain('Pod debug uses it');
});

test('a wait for pods that never appear names what failed to create them', async () => {
  const event = make(
    'Event',
    'one',
    {},
    { involvedObject: { kind: 'ReplicaSet', name: 'dns' }, message: 'exceeded quota' },
  );
  const wait = (kube) => waitFor(kube, PODS, { namespace: 'a', labels: 'app=dns' }, (pods) => pods[0]);
  expect(await evidenceOf([event], wait)).toContain('no Pod with app=dns in a. ReplicaSet dns: exceeded quota');
});

test('verify-node blames no firewall for a DNS pod that is not ready', async () => {
  const dns = make('Pod', 'coredns', {}, having('Ready', 'False', 'containers with unready status'));
  const worker = make('Node', 'pi', {}, having('Ready', 'True', ''));
  expect(await evidenceOf([dns], (kube) => verifyNode(kube, worker, [worker], {}))).toMatch(
    /^node-dns-failed: Pod coredns: .*unready/,
  );
});

test('a namespace that an APIService blocks is waited for only while that may be starting', async () => {
  const namespace = make(
    'Namespace',
    'a',
    DELETED,
    having('NamespaceDeletionDiscoveryFailure', 'True', 'Discovery failed'),
  );
  const api = (reason: string) =>
    make('APIService', 'v1.example.com', {}, having('Available', 'False', 'no service', reason));
  const wait = (kube) => ensureNamespace(kube, 'a');
  expect(await evidenceOf([namespace, api('ServiceNotFound')], wait)).toMatch(/^namespace-stuck: .*v1.example.com/);
  expect(await evidenceOf([namespace, api('MissingEndpoints')], wait)).toMatch(/^timed-out: .*v1.example.com/);
});

test.each([
  ['example.com/hold', 5, false],
  ['example.com/hold', 31, true],
  ['kubernetes.io/pvc-protection', 200, false],
  ['service.k8s.aws/resources', 200, false],
])('a namespace with the finalizer %s after %d s: stuck is %s', async (finalizer, seconds, isStuck) => {
  const message = `Some content in the namespace has finalizers remaining: ${finalizer} in 1 resource instances`;
  const namespace = make('Namespace', 'a', DELETED, having('NamespaceFinalizersRemaining', 'True', message));
  expect(!!(await stuckNamespace(still([]), namespace, seconds * 1000, { orFinalizers: true }))).toBe(isStuck);
});

test.each([
  [90, false],
  [200, true],
])('a namespace whose pods are slow to stop after %d s: stuck is %s', async (seconds, isStuck) => {
  const conditions = [
    { type: 'NamespaceDeletionContentFailure', status: 'True', message: 'unexpected items still remain' },
    { type: 'NamespaceContentRemaining', status: 'True', message: 'remaining: pods. has 2 resource instances' },
  ];
  const namespace = make('Namespace', 'a', DELETED, { status: { conditions } });
  expect(!!(await stuckNamespace(still([]), namespace, seconds * 1000))).toBe(isStuck);
});

test('a namespace is not stuck on an APIService that has just been deleted', async () => {
  const namespace = make('Namespace', 'a', DELETED, having('NamespaceDeletionDiscoveryFailure', 'True', 'Failed'));
  expect(await stuckNamespace(still([]), namespace, 3_600_000)).toBeUndefined();
});

test("a problem detector's healthy condition is not an error of a Node", () => {
  const stateWith = (status: string) => nodeState(make('Node', 'a', {}, having('KernelDeadlock', status, '')));
  expect([stateWith('False'), stateWith('True')].map((text) => text.includes('KernelDeadlock'))).toEqual([false, true]);
});

async function afterSeconds(seconds: number, look: () => Promise<unknown>) {
  vi.useFakeTimers({ toFake: ['Date'] });
  await look();
  vi.setSystemTime(Date.now() + seconds * 1000);
  return look().then(
    () => undefined,
    ({ code }) => code,
  );
}

const QUOTA = 'failed quota: q: must specify limits.cpu';
const webhook = (name: string) => `failed calling webhook "own": Post "https://${name}.policy.svc:443/validate"`;

test.each([
  [QUOTA, QUOTA, 11, 'pod-refused'],
  [webhook('gone'), webhook('gone'), 11, undefined],
  [webhook('gone'), webhook('gone'), 61, 'pod-refused'],
  [webhook('starting'), webhook('starting'), 200, undefined],
  [QUOTA, undefined, 200, undefined],
  ['serviceaccount "logs" not found', 'admission webhook "no-bare-pods" denied the request', 200, undefined],
])('a workload that complains of %s, where a dry run gets %s after %d s', async (complaint, refusal, seconds, code) => {
  const starting = [make('Service', 'starting', {}, { spec: { selector: { app: 'own' } } }), make('Pod', 'own')];
  const watcher = new WorkloadWatcher(still(starting, refusal));
  const workload = make('DaemonSet', 'logs', {}, { spec: { template: { spec: {} } } });
  expect(await afterSeconds(seconds, () => watcher.judgeRefusal(workload, complaint, false))).toBe(code);
});

test.each([
  [{}, 'claim-unbound'],
  [{ storageClassName: 'fast' }, 'claim-unbound'],
  [{ storageClassName: 'slow' }, undefined],
])('a PVC with %j where the only class is slow, and no default', async (spec, code) => {
  const claim = make('PersistentVolumeClaim', 'data', {}, { spec, status: { phase: 'Pending' } });
  const watcher = new WorkloadWatcher(still([claim, make('StorageClass', 'slow')]));
  const pod = make('Pod', 'db', {}, { spec: { volumes: [{ persistentVolumeClaim: { claimName: 'data' } }] } });
  expect(await afterSeconds(31, () => watcher.unboundClaim(pod))).toBe(code);
});

const node = (architecture: string, ready = 'True', spec = {}) =>
  make(
    'Node',
    'one',
    {},
    {
      spec,
      status: { ...having('Ready', ready, 'no network').status, nodeInfo: { operatingSystem: 'linux', architecture } },
    },
  );

const ago = (minutes: number) => ({ creationTimestamp: new Date(Date.now() - minutes * 60_000).toISOString() });
const tainted = (key: string, metadata: object) => ({
  ...node('amd64', 'False', { taints: [{ key, effect: 'NoSchedule' }] }),
  metadata: { name: 'one', ...metadata },
});

test.each([
  [[tainted('node.kubernetes.io/not-ready', ago(1))], 'warn', 'still starting'],
  [[tainted('node.kubernetes.io/not-ready', ago(60))], 'fail', 'no network'],
  [[tainted('gpu', ago(1))], 'fail', 'no network'],
  [[make('Namespace', 'kube-system', ago(1))], 'warn', 'still starting'],
  [[tainted('fargate', { labels: { 'eks.amazonaws.com/compute-type': 'fargate' } })], 'warn', 'autoscaler'],
  [[node('arm64')], 'pass', '1 node'],
  [[node('arm')], 'fail', 'one is linux/arm'],
  [[node('amd64', 'False')], 'fail', 'no network'],
  [[node('amd64', 'True', { taints: [{ key: 'gpu', effect: 'NoSchedule' }] })], 'fail', 'gpu:NoSchedule'],
  [[], 'fail', 'has none'],
  [[make('ConfigMap', 'cluster-autoscaler-status')], 'warn', 'autoscaler'],
])('nodes are judged before anything is deployed: %#', async (objects, level, text) => {
  const finding = await checkNodes(still(objects), { title: 'the agent', pod: { spec: {} } });
  expect(finding).toMatchObject({ level, message: expect.stringContaining(text) });
});
