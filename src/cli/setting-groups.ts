import { AGENT_SETTINGS } from '../settings/table/agent.ts';
import { CLUSTER_SETTINGS, NODE_SETTINGS } from '../settings/table/cluster.ts';
import { CONTAINER_SETTINGS } from '../settings/table/containers.ts';
import { DOWNLOAD_SETTINGS } from '../settings/table/download.ts';
import { MONITORING_SETTINGS } from '../settings/table/monitoring.ts';
import { keysOf, type SettingKey } from '../settings/table.ts';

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
