import { CHANGING, DOWNLOADS, FLEET_INSTALLATION, JOINING, TARGET } from '../../settings/table.ts';
import type { Command } from '../command.ts';

const CONNECTING = ['fleetFile', 'concurrency', 'acceptNewHostKeys', 'sudoPassword'] as const;

export const NODE_COMMANDS: Command[] = [
  {
    name: 'cluster-info',
    summary: 'Show how to reach the cluster, and the join command',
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
    load: async () => (await import('../../actions/cluster-info.ts')).run,
  },
  {
    name: 'join-worker',
    summary: 'Add this machine to a k3s cluster as a worker',
    settings: JOINING,
    load: async () => (await import('../../actions/join.ts')).joinWorker,
  },
  {
    name: 'join-server',
    summary: 'Add this machine to a k3s cluster as another server',
    settings: [...JOINING, 'publicAddress'],
    load: async () => (await import('../../actions/join.ts')).joinServer,
  },
  {
    name: 'add-worker',
    summary: 'Add a worker node to a k3d or minikube cluster',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../../actions/nodes.ts')).addWorker,
  },
  {
    name: 'remove-node',
    summary: 'Drain a node and delete it, with its volumes',
    operands: '<name>',
    settings: ['force', 'keepData', 'skipCheck', ...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../../actions/remove-node.ts')).run,
  },
  {
    name: 'verify-node',
    summary: 'Test DNS and logs from a pod on each node, or on those named',
    operands: '[name...]',
    settings: [...TARGET, 'dryRun'],
    load: async () => (await import('../../actions/nodes.ts')).verifyNodes,
  },
  {
    name: 'token list',
    summary: 'List the join tokens that are still valid',
    settings: TARGET,
    load: async () => (await import('../../actions/nodes.ts')).listJoinTokens,
  },
  {
    name: 'token revoke',
    summary: 'Revoke a join token before it expires',
    operands: '<id>',
    settings: [...TARGET, 'dryRun'],
    load: async () => (await import('../../actions/nodes.ts')).revokeJoinToken,
  },
  {
    name: 'fleet apply',
    summary: 'Create or update a k3s cluster on the hosts in a file, over SSH',
    settings: [...CONNECTING, 'prune', 'upgradeBatch', 'saveKubeconfig', ...FLEET_INSTALLATION, ...CHANGING],
    load: async () => (await import('../../actions/fleet-apply.ts')).run,
  },
  {
    name: 'fleet reset',
    summary: 'Remove k3s from all the hosts in a file',
    settings: [...CONNECTING, 'force', 'keepData', 'releaseUrl', 'caFile', ...CHANGING],
    load: async () => (await import('../../actions/fleet-reset.ts')).run,
  },
  {
    name: 'fleet inspect-host',
    internal: true,
    summary: 'Describe this host as JSON; a fleet runs it on each host',
    settings: ['dataDir'],
    load: async () => (await import('../../actions/fleet-inspect-host.ts')).run,
  },
  {
    name: 'fleet start-host',
    internal: true,
    summary: 'Start k3s on this host, with no workloads yet; a fleet runs it',
    settings: ['dataDir'],
    load: async () => (await import('../../actions/fleet-start-host.ts')).run,
  },
  {
    name: 'fleet leave-host',
    internal: true,
    summary: 'Remove k3s from this host without contacting its cluster; a fleet runs it',
    settings: ['force', 'keepData', 'dryRun'],
    load: async () => (await import('../../actions/uninstall.ts')).leaveFleet,
  },
];
