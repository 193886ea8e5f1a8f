import { isIP } from 'node:net';
import * as parse from '../parsers.ts';
import { anyText, filePath, offByDefault, onByDefault, type Setting, variableOnly } from '../setting.ts';

export const DISTRO_TYPES = ['k3s', 'k3d', 'kind', 'minikube'] as const;
export type DistroType = (typeof DISTRO_TYPES)[number];
export type ClusterType = DistroType | 'existing';

const clusterType: parse.Parser<ClusterType | 'auto'> = (value) => {
  if (value.toLowerCase() === 'talos') {
    throw new parse.InvalidValue(
      'cannot be talos: create that cluster with talosctl, then use --cluster-type existing',
    );
  }
  return parse.oneOf(['auto', ...DISTRO_TYPES, 'existing'])(value);
};

/** k3s accepts a CIDR of any size and of either IP family, and treats an empty option as unset. */
const areRanges = (text: string): boolean =>
  !text || text.split(',').every((range) => isIP(/^(.+)\/\d{1,3}$/.exec(range)?.[1] ?? '') > 0);

/** The Kubernetes version, as set by a variable that is specific to one distribution. */
export const versionOn = (type: DistroType) =>
  ({ help: `The Kubernetes version, on ${type}`, parser: parse.kubernetesVersion, flag: false }) as const;

export const CLUSTER_SETTINGS = {
  clusterType: {
    help: 'The cluster type: auto, k3s, k3d, kind, minikube or existing',
    parser: clusterType,
    value: 'type',
    variables: ['CLUSTER_TYPE'],
    default: 'auto',
  },
  name: {
    help: 'Select a cluster that `slipway list` shows, or name a new one',
    parser: parse.text,
    value: 'name',
    variables: ['SLIPWAY_NAME'],
    otherwise: 'The only cluster',
    remember: 'cluster',
  },
  useExistingCluster: { ...offByDefault('The same as cluster type existing'), ...variableOnly('USE_EXISTING_CLUSTER') },
  autoDetect: { ...onByDefault('When false, cluster type auto means k3s'), ...variableOnly('AUTO_DETECT') },
  kubernetesVersion: {
    help: 'The Kubernetes version, such as v1.34.3',
    parser: parse.kubernetesVersion,
    value: 'version',
    otherwise: "The distribution's version variable; otherwise a pinned version that the host supports",
    remember: 'host',
    inForce: (text) => parse.REPORTED_VERSION.test(text),
  },
  k3sVersion: { ...versionOn('k3s'), variables: ['K3S_VERSION', 'INSTALL_K3S_VERSION'] },
  environment: {
    help: 'The size of monitoring and of minikube: dev, staging or production',
    parser: parse.oneOf(['dev', 'staging', 'production'], {
      development: 'dev',
      stage: 'staging',
      prod: 'production',
    }),
    value: 'name',
    variables: ['PIPEOPS_ENVIRONMENT'],
    sharedVariables: ['CLUSTER_ENVIRONMENT', 'ENVIRONMENT'],
    otherwise: 'Sized from the host',
    remember: 'cluster',
  },
  ipFamily: {
    help: 'The IP families of a new k3s cluster: ipv4, ipv6 or dual',
    parser: parse.oneOf(['ipv4', 'ipv6', 'dual'], { 'dual-stack': 'dual', dualstack: 'dual' }),
    value: 'family',
    otherwise: 'Derived from the CIDRs or the node IP; otherwise ipv4, if the host has it',
  },
  podCidr: {
    help: 'The pod CIDR, or one for each IP family',
    parser: parse.cidrs,
    value: 'range',
    otherwise: 'An unused range',
    remember: 'host',
    inForce: areRanges,
  },
  serviceCidr: {
    help: 'The Service CIDR, or one for each IP family',
    parser: parse.cidrs,
    value: 'range',
    otherwise: 'An unused range',
    remember: 'host',
    inForce: areRanges,
  },
  autoRenew: {
    help: "Renew k3s's certificates and your kubeconfig entry before they expire, from a timer that restarts k3s",
    parser: parse.boolean,
    variables: ['SLIPWAY_AUTO_RENEW'],
    otherwise: 'On for a k3s that Slipway installs',
    remember: 'host',
  },
  fresh: offByDefault('Start with no data, and do not restore the data that an uninstall kept'),
  distroConfig: { ...filePath('A YAML file merged into the configuration of k3s, k3d or kind'), remember: 'host' },
} as const satisfies Record<string, Setting>;

/** The settings of this machine as a node of a k3s cluster. */
export const NODE_SETTINGS = {
  nodeName: {
    help: "This node's name",
    parser: parse.dnsName,
    value: 'name',
    variables: ['K3S_NODE_NAME'],
    otherwise: 'The host name',
    remember: 'host',
    inForce: anyText,
  },
  nodeIp: {
    help: 'The address at which other nodes reach this one, or one for each IP family',
    parser: parse.ipAddresses,
    value: 'address',
    otherwise: 'Detected on the host',
    remember: 'host',
    inForce: (text) => !text || text.split(',').every(isIP),
  },
  nodeExternalIp: {
    help: 'The address at which nodes in other networks reach this one',
    parser: parse.ipAddresses,
    value: 'address',
    remember: 'host',
  },
  dataDir: {
    help: "k3s's data directory",
    parser: parse.path,
    value: 'directory',
    variables: ['K3S_DATA_DIR'],
    default: '/var/lib/rancher/k3s',
    remember: 'host',
    inForce: anyText,
  },
  publicAddress: {
    help: 'The address for the API server certificate and the join command',
    parser: parse.hostOrAddress,
    value: 'address',
    variables: ['SERVER_IP'],
    otherwise: "The node's address",
    remember: 'host',
  },
  wireguard: { ...offByDefault('Encrypt traffic between nodes with WireGuard'), remember: 'host' },
} as const satisfies Record<string, Setting>;

const NAME = '[A-Za-z0-9]([\\w.-]{0,61}[A-Za-z0-9])?';
const KEY = `([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?${NAME}`;

export const label = parse.matching(new RegExp(`^${KEY}=(${NAME})?$`), 'a Kubernetes label such as disk=ssd');
export const taint = parse.matching(
  new RegExp(`^${KEY}(=(${NAME})?)?:(NoSchedule|PreferNoSchedule|NoExecute)$`),
  'a taint such as gpu=true:NoSchedule (or PreferNoSchedule, or NoExecute)',
);

export const JOIN_SETTINGS = {
  server: {
    help: 'The k3s server to join',
    parser: parse.url,
    value: 'url',
    variables: ['K3S_URL'],
    remember: 'host',
    inForce: (text) => !text || URL.canParse(text),
  },
  joinToken: {
    help: 'A file that contains the join token',
    parser: parse.token,
    flag: 'join-token-file',
    value: 'file',
    variables: ['K3S_TOKEN'],
    secret: true,
  },
  nodeType: {
    help: 'With the value agent, install joins this host as a worker',
    parser: parse.oneOf(['server', 'agent'], { worker: 'agent' }),
    ...variableOnly('NODE_TYPE'),
    default: 'server',
  },
  ttl: { help: 'How long the join token is valid', parser: parse.duration, value: 'time', otherwise: '1h' },
  tokenDescription: {
    help: 'A description of the join token, shown by `token list`',
    parser: parse.text,
    value: 'text',
  },
  clusterInit: {
    ...offByDefault("Store k3s's data in etcd, so that more servers can join"),
    variables: ['K3S_CLUSTER_INIT'],
    remember: 'host',
  },
  nodeLabel: {
    help: 'A label to set when this k3s node registers',
    parser: label,
    value: 'key=value',
    repeats: 'commas',
    remember: 'host',
  },
  nodeTaint: {
    help: 'A taint to set when this k3s node registers',
    parser: taint,
    value: 'key=value:effect',
    repeats: 'commas',
    remember: 'host',
  },
} as const satisfies Record<string, Setting>;
