// Which remembered settings --reset-settings returns to their defaults.

import { isRecalled } from './setting.ts';
import { SETTINGS, type SettingKey } from './table.ts';

/**
 * Slipway chose these values, or received them from a server or from install.sh. A config file rarely contains them.
 */
const CHOSEN: SettingKey[] = [
  'name',
  'kubernetesVersion',
  'podCidr',
  'serviceCidr',
  'nodeName',
  'nodeIp',
  'server',
  'offline',
  'releaseUrl',
];

const FIXED_AT_CREATION = 'It cannot be changed after the cluster is created.';

/** These settings are also kept, with a warning that gives the reason. */
export const NEVER_RESET: Partial<Record<SettingKey, string>> = {
  dataDir: "k3s's data cannot be moved.",
  clusterInit: 'k3s cannot move its data out of etcd.',
  wireguard: 'Every node must be restarted to change it: pass --no-wireguard to do that.',
  namespace: 'The agent cannot move to another namespace.',
  agentVia: 'To move the agent, pass --agent-via manifest.',
  monitoringStorageClass: 'A PVC cannot change its storage class.',
  workers: FIXED_AT_CREATION,
  nodeImage: FIXED_AT_CREATION,
  k3dServers: FIXED_AT_CREATION,
  k3dApiPort: FIXED_AT_CREATION,
  minikubeDriver: FIXED_AT_CREATION,
  minikubeCpus: FIXED_AT_CREATION,
  minikubeMemory: FIXED_AT_CREATION,
};

export const isResettable = (key: SettingKey): boolean =>
  isRecalled(SETTINGS[key]) && !CHOSEN.includes(key) && !(key in NEVER_RESET);
