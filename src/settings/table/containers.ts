import * as parse from '../parsers.ts';
import { offByDefault, type Setting, variableOnly } from '../setting.ts';
import { versionOn } from './cluster.ts';

const workers = parse.integer(0, 50);

const k3dName: parse.Parser<string> = (value) => {
  if (value.length > 32) throw new parse.InvalidValue('must be at most 32 characters, as k3d requires');
  return parse.dnsLabel(value);
};

const kindName: parse.Parser<string> = (value) => {
  if (value.length > 49)
    throw new parse.InvalidValue('must be at most 49 characters, since its node is named NAME-control-plane');
  return parse.dnsLabel(value);
};

const MINIKUBE_KEYWORDS = 'start stop status delete config open profile addons cache logs'.split(' ');

const minikubeProfile: parse.Parser<string> = (value) => {
  // minikube profile names are case-sensitive, so the letter case is kept.
  if (value.length < 2 || MINIKUBE_KEYWORDS.includes(parse.dnsLabel(value))) {
    throw new parse.InvalidValue("must have two characters or more, and not be one of minikube's commands");
  }
  return value;
};

const orMax =
  (kind: parse.Parser<number>): parse.Parser<number | 'max'> =>
  (value) =>
    value.toLowerCase() === 'max' ? 'max' : kind(value);

const minikubeMemory: parse.Parser<number> = (value) => {
  const memory = parse.mebibytes(value);
  if (memory < 1800) throw new parse.InvalidValue('must be at least 1800 (MiB), as minikube requires; 4 GiB is 4g');
  return memory;
};

const localName = (what: string, variable: string, parser: parse.Parser<string>) =>
  ({ help: `The ${what}'s name`, parser, ...variableOnly(variable), otherwise: 'pipeops' }) as const;

/** Clusters whose nodes are containers: k3d, kind and minikube. */
export const CONTAINER_SETTINGS = {
  workers: {
    help: 'Worker nodes on k3d, kind or minikube',
    parser: workers,
    value: 'count',
    otherwise: '0',
    remember: 'host',
  },
  nodeImage: {
    help: "The nodes' container image",
    parser: parse.imageName,
    value: 'image',
    variables: ['SLIPWAY_NODE_IMAGE'],
    otherwise: "The distribution's default",
    remember: 'host',
  },
  kindClusterName: localName('kind cluster', 'KIND_CLUSTER_NAME', kindName),
  kindKubernetesVersion: { ...versionOn('kind'), variables: ['KIND_K8S_VERSION'] },
  kindWorkers: { help: 'Worker nodes, on kind', parser: workers, ...variableOnly('KIND_WORKERS') },
  k3dClusterName: localName('k3d cluster', 'K3D_CLUSTER_NAME', k3dName),
  k3dK3sVersion: { ...versionOn('k3d'), variables: ['K3D_K3S_VERSION'] },
  k3dServers: {
    help: 'Server nodes, on k3d',
    parser: parse.integer(1, 9),
    ...variableOnly('K3D_SERVERS'),
    otherwise: '1',
    remember: 'host',
  },
  k3dAgents: { help: 'Worker nodes, on k3d', parser: workers, ...variableOnly('K3D_AGENTS') },
  k3dApiPort: {
    help: "The API's port on loopback, on k3d",
    parser: parse.integer(1, 65535),
    ...variableOnly('K3D_API_PORT'),
    otherwise: 'The first free port from 6443',
    remember: 'host',
  },
  minikubeProfile: localName('minikube profile', 'MINIKUBE_PROFILE', minikubeProfile),
  minikubeKubernetesVersion: { ...versionOn('minikube'), sharedVariables: ['KUBERNETES_VERSION'] },
  minikubeDriver: {
    help: "minikube's driver",
    // `none` and `ssh` are not supported: they install Kubernetes directly on a machine, and Slipway uses k3s for that.
    parser: parse.oneOf(
      ['docker', 'podman', 'kvm2', 'qemu2', 'vfkit', 'krunkit', 'hyperkit', 'virtualbox', 'vmware', 'parallels'],
      { kvm: 'kvm2', qemu: 'qemu2' },
    ),
    ...variableOnly('MINIKUBE_DRIVER'),
    otherwise: "The host's container runtime",
    remember: 'host',
  },
  minikubeCpus: {
    help: 'CPUs for each minikube node',
    parser: orMax(parse.integer(2, 1024)),
    ...variableOnly('MINIKUBE_CPUS'),
    otherwise: 'Depends on --environment',
    remember: 'host',
  },
  minikubeMemory: {
    help: 'Memory for each minikube node, such as 4096 or 4g',
    parser: orMax(minikubeMemory),
    ...variableOnly('MINIKUBE_MEMORY'),
    otherwise: 'Depends on --environment',
    remember: 'host',
  },
  macosClusterDefault: {
    help: 'The distribution that cluster type auto prefers on macOS',
    parser: parse.oneOf(['k3d', 'kind', 'minikube']),
    ...variableOnly('MACOS_CLUSTER_DEFAULT'),
    default: 'minikube',
  },
  allowDevClustersAsRoot: {
    ...offByDefault('Let root create a k3d, kind or minikube cluster'),
    ...variableOnly('ALLOW_DEV_CLUSTERS_AS_ROOT'),
  },
} as const satisfies Record<string, Setting>;
