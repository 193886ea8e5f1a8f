// Which remembered settings --reset-settings returns to their defaults.

import { isRecalled } from './setting.ts';
import { SETTINGS, type SettingKey } from './table.ts';

/** Slipway chose these, or was told them by a server or by install.sh. A config file seldom has them. */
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

const ONCE_MADE = 'It is fixed when the cluster is made.';

/** These stay too, with a warning that gives the reason. */
export const NEVER_RESET: Partial<Record<SettingKey, string>> = {
  dataDir: "k3s's data cannot be moved.",
  clusterInit: 'k3s cannot move its data out of etcd.',
  wireguard: 'Every node must be restarted to change it: give --no-wireguard for that.',
  namespace: 'The agent cannot move to another namespace.',
  agentVia: 'To move the agent, give --agent-via manifest.',
  monitoringStorageClass: 'A PVC cannot change its storage class.',
  workers: ONCE_MADE,
  nodeImage: ONCE_MADE,
  k3dServers: ONCE_MADE,
  k3dApiPort: ONCE_MADE,
  minikubeDriver: ONCE_MADE,
  minikubeCpus: ONCE_MADE,
  minikubeMemory: ONCE_MADE,
};

export const isResettable = (key: SettingKey): boolean =>
  isRecalled(SETTINGS[key]) && !CHOSEN.includes(key) && !(key in NEVER_RESET);
