import type { SettingKey } from '../../settings/table.ts';
import type { Command } from '../command.ts';
import { CHANGING, DOWNLOADS, TARGET } from '../setting-groups.ts';

const JOINING: SettingKey[] = [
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

export const JOIN_COMMANDS: Command[] = [
  {
    name: 'join-worker',
    summary: 'Add this machine to a k3s cluster',
    settings: JOINING,
    load: () => import('../commands/join-worker.ts'),
  },
  {
    name: 'join-server',
    summary: 'Add this machine to a k3s cluster as a further server',
    settings: [...JOINING, 'publicAddress'],
    load: () => import('../commands/join-server.ts'),
  },
  {
    name: 'cluster-info',
    summary: 'Show how to reach the cluster, and a line that joins a worker',
    settings: [
      ...TARGET,
      'ttl',
      'tokenDescription',
      'publicAddress',
      'releaseUrl',
      'mirror',
      'registryMirror',
      'caFile',
      'dryRun',
    ],
    load: () => import('../commands/cluster-info.ts'),
  },
  {
    name: 'token list',
    summary: 'List the join tokens that still work',
    settings: TARGET,
    load: () => import('../commands/token-list.ts'),
  },
  {
    name: 'token revoke',
    summary: 'End a join token early',
    operands: '<id>',
    settings: [...TARGET, 'dryRun'],
    load: () => import('../commands/token-revoke.ts'),
  },
  {
    name: 'verify-node',
    summary: 'Test DNS and logs from a pod on each node, or on those named',
    operands: '[name...]',
    settings: [...TARGET, 'dryRun'],
    load: () => import('../commands/verify-node.ts'),
  },
];
