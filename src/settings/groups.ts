import { AGENT_SETTINGS } from './table/agent.ts';
import { CLUSTER_SETTINGS, NODE_SETTINGS } from './table/cluster.ts';
import { CONTAINER_SETTINGS } from './table/containers.ts';
import { DOWNLOAD_SETTINGS } from './table/download.ts';
import { MONITORING_SETTINGS } from './table/monitoring.ts';
import { keysOf, type SettingKey } from './table.ts';

/** Every command takes these. */
export const OUTPUT: SettingKey[] = ['json', 'verbose', 'timeout', 'config', 'logFile'];
/** For commands that run a plan. */
export const CHANGING: SettingKey[] = ['dryRun', 'yes'];
/** What picks out a cluster that exists. */
export const TARGET: SettingKey[] = [
  'clusterType',
  'useExistingCluster',
  'kubeconfig',
  'context',
  ...keysOf(CONTAINER_SETTINGS).filter((key) => /ClusterName$|Profile$/.test(key)),
];
export const DOWNLOADS: SettingKey[] = keysOf(DOWNLOAD_SETTINGS);
const AGENT: SettingKey[] = keysOf(AGENT_SETTINGS);
/** All that describes the cluster and what goes on it. */
export const INSTALLATION: SettingKey[] = [
  ...AGENT,
  ...keysOf(CLUSTER_SETTINGS),
  ...keysOf(NODE_SETTINGS),
  ...keysOf(CONTAINER_SETTINGS),
  ...keysOf(MONITORING_SETTINGS),
  ...DOWNLOADS,
  ...TARGET,
  'skipCheck',
  'online',
  'bundle',
  'offline',
  'unset',
];

export const JOINING: SettingKey[] = [
  'server',
  'joinToken',
  'nodeName',
  'nodeIp',
  'nodeLabel',
  'nodeTaint',
  'dataDir',
  'kubernetesVersion',
  'k3sVersion',
  'podCidr',
  'serviceCidr',
  'distroConfig',
  'fresh',
  'skipCheck',
  'online',
  'bundle',
  'unset',
  ...DOWNLOADS,
  ...CHANGING,
];

const OF_ONE_HOST: SettingKey[] = ['nodeName', 'nodeIp'];
const OF_OTHER_DISTRIBUTIONS =
  /^(kind|k3d|minikube|macos)[A-Z]|^(workers|nodeImage|autoDetect|allowDevClustersAsRoot)$/;

/** What describes the whole cluster. The fleet file's `settings` takes the same. */
export const FLEET_INSTALLATION: SettingKey[] = INSTALLATION.filter(
  (key) => ![...TARGET, ...OF_ONE_HOST].includes(key) && !OF_OTHER_DISTRIBUTIONS.test(key),
);
