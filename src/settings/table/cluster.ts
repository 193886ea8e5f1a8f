import * as kinds from '../parsers.ts';
import type { Setting } from '../setting.ts';

export const DISTRO_TYPES = ['k3s', 'k3d', 'kind', 'minikube'] as const;
export type DistroType = (typeof DISTRO_TYPES)[number];
export type ClusterType = DistroType | 'existing';

const clusterType: kinds.Parser<ClusterType | 'auto'> = (value) => {
  if (value.toLowerCase() === 'talos') {
    throw new kinds.InvalidValue('cannot be talos: make that cluster with talosctl, then use --cluster-type existing');
  }
  return kinds.oneOf(['auto', ...DISTRO_TYPES, 'existing'])(value);
};

export const CLUSTER_SETTINGS = {
  clusterType: {
    help: 'The kind of cluster: auto, k3s, k3d, kind, minikube or existing',
    parser: clusterType,
    value: 'type',
    variables: ['CLUSTER_TYPE'],
    default: 'auto',
  },
  useExistingCluster: {
    help: 'The same as cluster type existing',
    parser: kinds.boolean,
    flag: false,
    variables: ['USE_EXISTING_CLUSTER'],
    default: false,
  },
  autoDetect: {
    help: 'When false, cluster type auto means k3s',
    parser: kinds.boolean,
    flag: false,
    variables: ['AUTO_DETECT'],
    default: true,
  },
  kubernetesVersion: {
    help: 'The Kubernetes version, such as v1.34.3',
    parser: kinds.kubernetesVersion,
    value: 'version',
    otherwise: "The distribution's own variable; else pinned, to suit the host",
    remember: 'host',
  },
  k3sVersion: {
    help: 'The Kubernetes version, on k3s',
    parser: kinds.kubernetesVersion,
    flag: false,
    variables: ['K3S_VERSION', 'INSTALL_K3S_VERSION'],
  },
  environment: {
    help: 'The size of monitoring and of minikube: dev, staging or production',
    parser: kinds.oneOf(['dev', 'staging', 'production'], { development: 'dev', stage: 'staging', prod: 'production' }),
    value: 'name',
    variables: ['PIPEOPS_ENVIRONMENT'],
    sharedVariables: ['CLUSTER_ENVIRONMENT', 'ENVIRONMENT'],
    otherwise: 'Sized from the host',
    remember: 'cluster',
  },
  podCidr: {
    help: "The pods' address range",
    parser: kinds.cidr,
    value: 'range',
    otherwise: 'A free one',
    remember: 'host',
  },
  serviceCidr: {
    help: "The Services' address range",
    parser: kinds.cidr,
    value: 'range',
    otherwise: 'A free one',
    remember: 'host',
  },
  fresh: { help: 'Start anew, leaving kept data aside', parser: kinds.boolean, default: false },
  distroConfig: {
    help: 'A YAML file merged into the configuration of k3s, k3d or kind',
    parser: kinds.path,
    value: 'file',
    remember: 'host',
  },
} as const satisfies Record<string, Setting>;
