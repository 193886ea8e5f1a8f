import type { Setting, ValuesOf } from './setting.ts';
import { AGENT_SETTINGS } from './table/agent.ts';
import { BACKUP_SETTINGS, REPOSITORY_SETTINGS } from './table/backup.ts';
import { CLUSTER_SETTINGS, JOIN_SETTINGS, NODE_SETTINGS } from './table/cluster.ts';
import { CONTAINER_SETTINGS } from './table/containers.ts';
import { BUNDLE_SETTINGS, DOWNLOAD_SETTINGS } from './table/download.ts';
import { EVERYDAY_SETTINGS } from './table/everyday.ts';
import { FLEET_SETTINGS, STAGE_SETTINGS } from './table/fleet.ts';
import { MONITORING_SETTINGS } from './table/monitoring.ts';
import { APP_SETTINGS, MAINTENANCE_SETTINGS, REMOVAL_SETTINGS, RUN_SETTINGS } from './table/run.ts';

/** Flags, variables, config keys, validation and help are all derived from this table. */
const TABLE = {
  ...AGENT_SETTINGS,
  ...CLUSTER_SETTINGS,
  ...NODE_SETTINGS,
  ...CONTAINER_SETTINGS,
  ...MONITORING_SETTINGS,
  ...APP_SETTINGS,
  ...JOIN_SETTINGS,
  ...FLEET_SETTINGS,
  ...STAGE_SETTINGS,
  ...DOWNLOAD_SETTINGS,
  ...BUNDLE_SETTINGS,
  ...MAINTENANCE_SETTINGS,
  ...REPOSITORY_SETTINGS,
  ...BACKUP_SETTINGS,
  ...EVERYDAY_SETTINGS,
  ...REMOVAL_SETTINGS,
  ...RUN_SETTINGS,
};

export type Settings = ValuesOf<typeof TABLE>;
export type SettingKey = keyof Settings;

export const SETTINGS: Record<SettingKey, Setting> = TABLE;

export function keysOf<Group extends Partial<Record<SettingKey, Setting>>>(group: Group): SettingKey[] {
  return Object.keys(group) as SettingKey[];
}

/** The headings in a command's help. Settings that are under no heading control the run itself. */
export const TOPICS: Record<string, object[]> = {
  Agent: [AGENT_SETTINGS],
  Cluster: [CLUSTER_SETTINGS, NODE_SETTINGS, CONTAINER_SETTINGS],
  'Monitoring and essentials': [MONITORING_SETTINGS],
  Apps: [APP_SETTINGS],
  Joining: [JOIN_SETTINGS],
  Hosts: [FLEET_SETTINGS, STAGE_SETTINGS],
  Repository: [REPOSITORY_SETTINGS],
  Downloads: [DOWNLOAD_SETTINGS, BUNDLE_SETTINGS],
};

/** Every command takes these. */
export const OUTPUT: SettingKey[] = ['json', 'verbose', 'quiet', 'timeout', 'config', 'logFile'];
/** For commands that run a plan. */
export const CHANGING: SettingKey[] = ['dryRun', 'yes'];
/** The settings that select an existing cluster. */
export const TARGET: SettingKey[] = [
  'clusterType',
  'name',
  'useExistingCluster',
  'kubeconfig',
  'context',
  ...keysOf(CONTAINER_SETTINGS).filter((key) => /ClusterName$|Profile$/.test(key)),
];
export const DOWNLOADS: SettingKey[] = keysOf(DOWNLOAD_SETTINGS);
const AGENT: SettingKey[] = keysOf(AGENT_SETTINGS);
/** The settings that describe the cluster and what is installed on it. */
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
  'nodeExternalIp',
  'nodeLabel',
  'nodeTaint',
  'dataDir',
  'kubernetesVersion',
  'k3sVersion',
  'podCidr',
  'serviceCidr',
  'distroConfig',
  'autoRenew',
  'fresh',
  'skipCheck',
  'online',
  'bundle',
  'unset',
  'resetSettings',
  ...DOWNLOADS,
  ...CHANGING,
];

const OF_ONE_HOST: SettingKey[] = ['nodeName', 'nodeIp', 'nodeExternalIp'];
const OF_OTHER_DISTRIBUTIONS =
  /^(kind|k3d|minikube|macos)[A-Z]|^(workers|nodeImage|autoDetect|allowDevClustersAsRoot)$/;

/** The settings that apply to the whole cluster. `settings` in the fleet file accepts the same keys. */
export const FLEET_INSTALLATION: SettingKey[] = INSTALLATION.filter(
  (key) => ![...TARGET, ...OF_ONE_HOST].includes(key) && !OF_OTHER_DISTRIBUTIONS.test(key),
);
