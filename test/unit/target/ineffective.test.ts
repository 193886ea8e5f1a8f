import { afterEach, expect, test, vi } from 'vitest';
import { COMMANDS } from '../../../src/cli/commands.ts';
import { kind } from '../../../src/distros/containers/kind.ts';
import { compareWithMade, record, shapeOf } from '../../../src/distros/containers/record.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { applyRules, RULES, withEffectiveSettings } from '../../../src/target/ineffective.ts';
import { HOSTS } from '../preflight/hosts.ts';
import { factsOf } from '../preflight/machine.ts';

afterEach(() => vi.unstubAllEnvs());

function judge(type, state: 'new' | 'ours' | 'theirs', given, previous = {}) {
  const ids: string[] = [];
  const capabilities = { ours: state !== 'theirs', ingress: type.startsWith('k3'), metricsServer: false };
  const settings = resolveSettings(given, previous);
  const situation = { type, exists: state !== 'new', capabilities, given, previous, settings };
  const inForce = applyRules(situation as never, (id) => ids.push(id.replace('setting.', '')));
  return { ids, inForce };
}

test.each([
  ['kind', 'new', { nodeName: 'a', nodeLabel: ['a=b'], wireguard: true }, ['node-name', 'wireguard', 'node-label']],
  ['kind', 'new', { k3dAgents: 1, minikubeCpus: 2 }, ['k3d-agents', 'minikube-cpus']],
  ['kind', 'new', { kindWorkers: 1, workers: 2 }, ['kind-workers']],
  ['kind', 'new', { kubernetesVersion: 'v1.33.4', nodeImage: 'node:v1.34.3' }, ['kubernetes-version']],
  ['kind', 'new', { kubernetesVersion: 'v1.34.3', nodeImage: 'node:v1.34.3', wireguard: false }, []],
  ['kind', 'theirs', { podCidr: '10.1.0.0/16', workers: 1 }, ['pod-cidr', 'workers']],
  ['minikube', 'new', { minikubeDriver: 'kvm2', nodeImage: 'base:1' }, ['node-image']],
  [
    'k3s',
    'new',
    { workers: 1, nodeImage: 'a:1', kindClusterName: 'b' },
    ['workers', 'node-image', 'kind-cluster-name'],
  ],
  ['k3s', 'new', { nodeName: 'a', clusterInit: true, distroConfig: '/a', registryMirror: 'https://a' }, []],
  ['k3s', 'theirs', { distroConfig: '/a', nodeTaint: ['a:NoSchedule'] }, ['distro-config', 'node-taint']],
  ['k3s', 'theirs', { ingress: false, registryMirror: 'https://a' }, ['ingress', 'registry-mirror']],
  ['existing', 'theirs', { kubernetesVersion: 'v1.34.3', dataDir: '/a' }, ['kubernetes-version', 'data-dir']],
  ['existing', 'theirs', { monitoringStorageClass: 'a', agentPort: 9000 }, ['agent-port', 'monitoring-storage-class']],
  ['existing', 'theirs', { agent: false, logLevel: 'debug' }, ['log-level']],
  ['host', 'new', { agentVia: 'binary', agentPort: 9000, podCidr: '10.1.0.0/16', vpa: true }, ['pod-cidr', 'vpa']],
] as const)('on %s, %s, %j', (type, state, given, ids) => expect(judge(type, state, given).ids).toEqual(ids));

test('the value in force replaces the requested value, and causes no warning itself', () => {
  const previous = { kubernetesVersion: 'v1.34.3+k3s1', nodeIp: '10.0.0.5' };
  expect(judge('k3s', 'theirs', { kubernetesVersion: 'v1.34', nodeIp: '10.0.0.5' }, previous).ids).toEqual([]);
  expect(judge('k3s', 'theirs', { kubernetesVersion: 'v1.35', nodeIp: '10.0.0.6' }, previous).inForce).toEqual(
    previous,
  );
  expect(judge('k3s', 'ours', { clusterInit: false }, { clusterInit: true }).inForce).toEqual({ clusterInit: true });
  expect(judge('kind', 'ours', { wireguard: true }, { wireguard: true }).inForce).toEqual({ wireguard: false });
});

test('a node image that the shell exports for all its clusters is ignored for k3s', () => {
  vi.stubEnv('SLIPWAY_NODE_IMAGE', 'a:1');
  expect(['a:1', 'b:1'].map((nodeImage) => judge('k3s', 'new', { nodeImage }).ids)).toEqual([[], ['node-image']]);
});

test('every setting of the nodes has a rule, so a new one needs a decision', async () => {
  const { TOPICS } = await import('../../../src/settings/table.ts');
  const ofNodes = [...TOPICS.Cluster, ...TOPICS.Joining].flatMap(Object.keys);
  const taken = COMMANDS[0].settings.filter((key) => ofNodes.includes(key));
  // These choose the cluster, or say by their names where they apply.
  const exempt =
    /^(clusterType|name$|useExistingCluster|autoDetect|nodeType|fresh|environment|macos|allowDev)|.Version$/;
  expect(taken.filter((key) => !exempt.test(key) && !RULES.some(({ keys }) => keys.includes(key)))).toEqual([]);
});

test('a container cluster keeps the settings that it was created with, even if an earlier release stored more', async () => {
  const made = { kubernetesVersion: 'v1.34.3', podCidr: '10.44.0.0/16', serviceCidr: '10.45.0.0/16', ingress: false };
  const tool = { type: 'kind', mapsIngressOnce: true, workers: ({ settings }) => settings.workers, shape: () => ({}) };
  const receipt = Receipt.unsaved();
  const site = {
    name: 'a',
    key: 'kind-a',
    receipt,
    facts: await factsOf(HOSTS.laptop),
    settings: resolveSettings(made),
  };
  await record(site, { finished: true, shape: shapeOf(tool as never, site) });

  const overrides = { kindKubernetesVersion: 'v1.35.0', podCidr: '10.46.0.0/16', ingress: true };
  const previous = { ...made, workers: 2 };
  const settings = resolveSettings({ ...overrides, kubernetesVersion: 'v1.35.0' }, previous);
  const distro = {
    ...kind,
    compareWithMade: async (site, given) => compareWithMade(tool as never, site, { workers: 0 } as never, given),
  };
  const cluster = { type: 'kind', capabilities: { ours: true } };
  const ids: string[] = [];
  const target = await withEffectiveSettings(
    { overrides, warn: (id) => ids.push(id) } as never,
    { cluster, previous, settings, local: { distro, site, state: 'running' } } as never,
  );
  expect(ids).toEqual(['kubernetes-version', 'pod-cidr', 'workers', 'ingress'].map((name) => `setting.${name}`));
  expect(target.settings).toMatchObject({ ...made, ingress: true, workers: undefined });
});
