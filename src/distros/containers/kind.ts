import { PINNED } from '../../download/versions.ts';
import { pollUntil } from '../../engine/async.ts';
import { usageError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { mergeConfig } from '../../engine/values.ts';
import { INGRESS_NODE_PORTS } from '../../host/facts/ports.ts';
import { fullImageName } from '../../host/image-name.ts';
import { volumeDirectory } from '../../host/paths.ts';
import { withoutCredentials } from '../../host/proxy.ts';
import type { Settings } from '../../settings/table.ts';
import type { Distro, LocalCluster } from '../distro.ts';
import { containerDistro } from './container-distro.ts';
import { type Config, freeIngressPorts, LOOPBACK, listAt, readDistroConfig } from './distro-config.ts';
import { asEnvironment, nodeProxy, PROXY_DROP_IN, proxyFile, saveProxy } from './proxy.ts';
import { digestOf } from './record.ts';
import { DEFAULT_HOSTS_IN_NODES, registryDirectory } from './registries.ts';
import { findCluster, isRunning, listContainers, type NodeContainer, runtime, runtimeOf, withRole } from './runtime.ts';
import { type IngressPorts, runTool, type ToolOptions } from './tool.ts';

const NODE_POLL_MS = 2_000;
const VOLUME_PATH = '/var/local-path-provisioner';

export const kind: Distro = containerDistro({
  type: 'kind',
  capabilities: { ingress: false, metricsServer: false, loadBalancer: false },
  volumePathInNodes: VOLUME_PATH,
  followsRegistryFiles: true,
  makeWritesKubeconfig: true,
  mapsIngressOnce: true,
  workers: ({ settings }) => workersOf(settings),
  nodeImage: ({ settings }) => nodeImageOf(settings),
  imagePuller: (site) => ({
    pull: (image, activity) => pullImage(site, image, activity),
    // The user's own configuration can add nodes, or registry settings that ctr does not read.
    takesAllImages: (workersOf(site.settings) ?? 0) <= 1 && !site.settings.distroConfig,
  }),

  shape(site) {
    kindConfig(site);
    return { '--distro-config': digestOf(site.settings.distroConfig, 'distribution config') };
  },

  find: (site, signal) => findCluster('kind', site, signal),

  async make(site, activity) {
    const proxy = await nodeProxy(site, activity.signal);
    // kind passes its proxy variables on Docker's command line, so a password is passed to containerd in a file
    // instead.
    const hasProxy = await saveProxy(site.key, proxy);
    const ports = await freeIngressPorts(site.settings);
    // --wait is not used, because it only polls and exits with 0 when it times out.
    await runKind(site, ['create', 'cluster', '--config', '-'], activity, {
      input: JSON.stringify(kindConfig(site, ports, hasProxy)),
      env: asEnvironment(withoutCredentials(proxy)),
    });
    return ports;
  },

  async start(site, { signal }) {
    const idle = (await listContainers('kind', site, signal)).filter((container) => !isRunning(container));
    // Nodes start one at a time in name order, the control plane first, so that each is likely to get its previous
    // address.
    await changeRestartPolicy(site, idle, ['no', 'on-failure:1'], signal);
    for (const { name, status } of idle.sort((a, b) => a.name.localeCompare(b.name))) {
      await runtime(site.facts, [status === 'paused' ? 'unpause' : 'start', name], { signal });
    }
  },

  async stop(site, { signal }) {
    const containers = await listContainers('kind', site, signal);
    await changeRestartPolicy(site, containers, ['on-failure', 'no'], signal);
    for (const { name, status } of containers)
      if (status === 'paused') await runtime(site.facts, ['unpause', name], { signal });
    await runtime(site.facts, ['stop', ...containers.map(({ name }) => name)], { signal });
  },

  // kind has no command to remove a node, and finds a cluster's nodes only by their containers.
  async removeWorker(site, node, { signal }) {
    if (withRole(await listContainers('kind', site, signal), 'worker').some(({ name }) => name === node))
      await runtime(site.facts, ['rm', '--force', '--volumes', node], { signal });
  },

  kubeconfig: (site, activity) => runKind(site, ['get', 'kubeconfig'], activity, { quiet: true }),
  importImage: (site, archive, activity) => runKind(site, ['load', 'image-archive', archive], activity),
  delete: (site, activity) => runKind(site, ['delete', 'cluster'], activity),
});

/** A node exits with an error when it is stopped, so with kind's restart policy Docker would start it again at boot. */
async function changeRestartPolicy(
  { facts }: LocalCluster,
  containers: NodeContainer[],
  [from, to]: [string, string],
  signal: AbortSignal,
): Promise<void> {
  const names = containers.filter(({ restartPolicy }) => restartPolicy === from).map(({ name }) => name);
  if (runtimeOf(facts) === 'docker' && names.length > 0)
    await runtime(facts, ['update', `--restart=${to}`, ...names], { signal });
}

function runKind(site: LocalCluster, args: string[], activity: Activity, options: ToolOptions = {}): Promise<string> {
  const env = { KIND_EXPERIMENTAL_PROVIDER: runtimeOf(site.facts), ...options.env };
  return runTool('kind', site, [...args, '--name', site.name], activity, { ...options, env });
}

/** Returns the nodes that will run pods, once kind has created them all and is about to run kubeadm. */
async function preparedNodes(site: LocalCluster, signal: AbortSignal): Promise<NodeContainer[] | undefined> {
  const containers = await listContainers('kind', site, signal);
  const workers = withRole(containers, 'worker');
  // kind keeps pods off the control plane once there is a worker.
  const nodes = workers.length > 0 ? workers : withRole(containers, 'control-plane');
  if (!nodes[0]) return undefined;
  await runtime(site.facts, ['exec', nodes[0].name, 'test', '-f', '/kind/kubeadm.conf'], { signal });
  return nodes;
}

async function pullImage(site: LocalCluster, image: string, { signal, progress }: Activity): Promise<void> {
  progress('Waiting for the nodes');
  const nodes = await pollUntil(() => preparedNodes(site, signal).catch(() => undefined), signal, NODE_POLL_MS);
  const pull = ['ctr', '--namespace=k8s.io', 'images', 'pull', '--hosts-dir=/etc/containerd/certs.d'];
  progress(`Pulling ${image}`);
  await Promise.all(
    nodes.map(({ name }) => runtime(site.facts, ['exec', name, ...pull, fullImageName(image)], { signal })),
  );
}

/**
 * At its default of 20 requests a second, the controller manager takes five seconds to start its controllers. The patch
 * has no apiVersion, so kind applies it to whichever kubeadm API version the node image needs.
 */
const QUICK_START = JSON.stringify({
  kind: 'ClusterConfiguration',
  controllerManager: { extraArgs: { 'kube-api-qps': '200', 'kube-api-burst': '400' } },
});

const workersOf = (settings: Settings): number | undefined => settings.workers ?? settings.kindWorkers;

/** Undefined leaves the choice to kind, whose default is the newest that it supports. */
export function nodeImageOf({ nodeImage, kubernetesVersion, registryMirror }: Settings): string | undefined {
  if (nodeImage) return nodeImage;
  if (!kubernetesVersion?.startsWith('v')) return undefined;
  const version = kubernetesVersion.replace(/\+.*/, '');
  // An image can be pulled from a mirror only by its tag, not by its digest.
  if (!registryMirror && PINNED.kindNodeImage.includes(`:${version}@`)) return PINNED.kindNodeImage;
  if (/^v\d+\.\d+\.\d/.test(version)) return `kindest/node:${version}`;
  throw usageError(
    'bad-setting',
    `kind has a node image for each exact version, and none for ${version}.`,
    `Pass all three numbers, such as --kubernetes-version ${version}.0, or an image with --node-image.`,
  );
}

export function kindConfig({ key, settings }: LocalCluster, ports?: IngressPorts, hasProxy = false): Config {
  const merged = mergeConfig(
    {
      kind: 'Cluster',
      apiVersion: 'kind.x-k8s.io/v1alpha4',
      networking: { apiServerAddress: LOOPBACK, podSubnet: settings.podCidr, serviceSubnet: settings.serviceCidr },
    },
    readDistroConfig(settings, [['nodes']]),
  );
  const nodes = listAt(merged, 'nodes');
  const isWorker = ({ role }: Config): boolean => role === 'worker';
  if (nodes.every(isWorker)) nodes.unshift({ role: 'control-plane' });
  while (nodes.filter(isWorker).length < (workersOf(settings) ?? 0)) nodes.push({ role: 'worker' });

  const mounts = [
    { hostPath: volumeDirectory(key), containerPath: VOLUME_PATH },
    { hostPath: registryDirectory(key), containerPath: DEFAULT_HOSTS_IN_NODES, readOnly: true },
    ...(hasProxy ? [{ hostPath: proxyFile(key), containerPath: PROXY_DROP_IN, readOnly: true }] : []),
  ];
  const mappings = (ports ? (['http', 'https'] as const) : []).map((scheme) => ({
    containerPort: INGRESS_NODE_PORTS[scheme],
    hostPort: ports?.[scheme],
    listenAddress: LOOPBACK,
  }));
  const entrance = nodes.find((node) => !isWorker(node));
  return {
    ...merged,
    kubeadmConfigPatches: [QUICK_START, ...listAt(merged, 'kubeadmConfigPatches')],
    nodes: nodes.map((node) => ({
      image: nodeImageOf(settings),
      ...node,
      extraMounts: [...listAt(node, 'extraMounts'), ...mounts],
      extraPortMappings: [...listAt(node, 'extraPortMappings'), ...(node === entrance ? mappings : [])],
    })),
  };
}
