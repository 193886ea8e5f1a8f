import * as kinds from '../kinds.ts';
import type { Setting } from '../setting.ts';

const workers = kinds.integer(0, 50);

/** Clusters whose nodes are containers: k3d, kind and minikube. */
export const CONTAINER_SETTINGS = {
  workers: {
    help: 'Worker nodes on k3d, kind or minikube',
    kind: workers,
    value: 'count',
    otherwise: '0',
    remember: 'host',
  },
  nodeImage: {
    help: "The nodes' container image",
    kind: kinds.imageName,
    value: 'image',
    variables: ['SLIPWAY_NODE_IMAGE'],
    otherwise: "The distribution's own",
    remember: 'host',
  },
  kindClusterName: {
    help: "The kind cluster's name",
    kind: kinds.dnsLabel,
    flag: false,
    variables: ['KIND_CLUSTER_NAME'],
    otherwise: 'pipeops',
  },
  kindKubernetesVersion: {
    help: 'The Kubernetes version, on kind',
    kind: kinds.kubernetesVersion,
    flag: false,
    variables: ['KIND_K8S_VERSION'],
  },
  kindWorkers: { help: 'Worker nodes, on kind', kind: workers, flag: false, variables: ['KIND_WORKERS'] },
  macosClusterDefault: {
    help: 'What auto prefers on macOS',
    kind: kinds.oneOf(['k3d', 'kind', 'minikube']),
    flag: false,
    variables: ['MACOS_CLUSTER_DEFAULT'],
    default: 'minikube',
  },
  allowDevClustersAsRoot: {
    help: 'Let root make a k3d, kind or minikube cluster',
    kind: kinds.boolean,
    flag: false,
    variables: ['ALLOW_DEV_CLUSTERS_AS_ROOT'],
    default: false,
  },
} as const satisfies Record<string, Setting>;
