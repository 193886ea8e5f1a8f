import { PINNED } from '../../../download/versions.ts';
import { usageError } from '../../../engine/errors.ts';
import { mergeConfig } from '../../../engine/values.ts';
import { INGRESS_NODE_PORTS } from '../../../host/facts/ports.ts';
import { volumeFolder } from '../../../host/paths.ts';
import type { Settings } from '../../../settings/table.ts';
import type { LocalCluster } from '../../distro.ts';
import { type Config, LOOPBACK, listAt, readDistroConfig } from '../distro-config.ts';
import { PROXY_DROP_IN, proxyFile } from '../proxy.ts';
import { DEFAULT_HOSTS_IN_NODES, registryFolder } from '../registries.ts';
import type { IngressPorts } from '../tool.ts';

export const VOLUME_PATH = '/var/local-path-provisioner';

/**
 * At its usual 20 requests a second, the controller manager takes five seconds to start its controllers.
 * With no apiVersion, kind fits the patch to whichever form of kubeadm's file the node image needs.
 */
const QUICK_START = JSON.stringify({
  kind: 'ClusterConfiguration',
  controllerManager: { extraArgs: { 'kube-api-qps': '200', 'kube-api-burst': '400' } },
});

export const workersOf = (settings: Settings): number | undefined => settings.workers ?? settings.kindWorkers;

/** Undefined leaves the choice to kind, whose default is the newest that it supports. */
export function nodeImageOf({ nodeImage, kubernetesVersion, registryMirror }: Settings): string | undefined {
  if (nodeImage) return nodeImage;
  if (!kubernetesVersion?.startsWith('v')) return undefined;
  const version = kubernetesVersion.replace(/\+.*/, '');
  // A mirror's copy can only be taken by its tag.
  if (!registryMirror && PINNED.kindNodeImage.includes(`:${version}@`)) return PINNED.kindNodeImage;
  if (/^v\d+\.\d+\.\d/.test(version)) return `kindest/node:${version}`;
  throw usageError(
    'bad-setting',
    `kind has a node image for each exact version, and none for ${version}.`,
    `Give all three numbers, such as --kubernetes-version ${version}.0, or an image with --node-image.`,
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
    { hostPath: volumeFolder(key), containerPath: VOLUME_PATH },
    { hostPath: registryFolder(key), containerPath: DEFAULT_HOSTS_IN_NODES, readOnly: true },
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
