import { JOIN_SETTINGS } from '../settings/table/cluster.ts';
import { REMOVAL_SETTINGS } from '../settings/table/run.ts';
import { keysOf } from '../settings/table.ts';
import { BUNDLE_COMMANDS } from './bundle/commands.ts';
import type { Command } from './command.ts';
import { FLEET_COMMANDS } from './fleet/commands.ts';
import { CHANGING, DOWNLOADS, INSTALLATION, JOINING, TARGET } from './setting-groups.ts';

export const DEFAULT_COMMAND = 'install';

const APP_INSTALL = ['set', 'values', 'withPrerequisites', 'adopt'] as const;

export const COMMANDS: Command[] = [
  {
    name: 'install',
    summary: 'Make or reuse a cluster, and deploy the agent',
    settings: [...INSTALLATION, ...keysOf(JOIN_SETTINGS), 'app', ...APP_INSTALL, ...CHANGING],
    load: async () => (await import('../actions/install.ts')).run,
  },
  {
    name: 'detect',
    summary: 'Show this host, and which distribution suits it',
    settings: [
      'clusterType',
      'autoDetect',
      'macosClusterDefault',
      'allowDevClustersAsRoot',
      'minikubeDriver',
      'dataDir',
    ],
    load: async () => (await import('../actions/detect.ts')).run,
  },
  {
    name: 'check',
    summary: 'Find what would go wrong, changing nothing',
    settings: [...INSTALLATION, 'fix', ...CHANGING],
    load: async () => (await import('../actions/check.ts')).run,
  },
  {
    name: 'join-worker',
    summary: 'Add this machine to a k3s cluster',
    settings: JOINING,
    load: async () => (await import('../actions/join.ts')).joinWorker,
  },
  {
    name: 'join-server',
    summary: 'Add this machine to a k3s cluster as a further server',
    settings: [...JOINING, 'publicAddress'],
    load: async () => (await import('../actions/join.ts')).joinServer,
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
    load: async () => (await import('../actions/cluster-info.ts')).run,
  },
  {
    name: 'token list',
    summary: 'List the join tokens that still work',
    settings: TARGET,
    load: async () => (await import('../actions/nodes.ts')).listJoinTokens,
  },
  {
    name: 'token revoke',
    summary: 'End a join token early',
    operands: '<id>',
    settings: [...TARGET, 'dryRun'],
    load: async () => (await import('../actions/nodes.ts')).revokeJoinToken,
  },
  {
    name: 'verify-node',
    summary: 'Test DNS and logs from a pod on each node, or on those named',
    operands: '[name...]',
    settings: [...TARGET, 'dryRun'],
    load: async () => (await import('../actions/nodes.ts')).verifyNodes,
  },
  ...FLEET_COMMANDS,
  {
    name: 'add-worker',
    summary: 'Add a worker node to a k3d or minikube cluster',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../actions/nodes.ts')).addWorker,
  },
  {
    name: 'image import',
    summary: 'Load an image archive into the nodes on this host',
    operands: '<file>',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../actions/image.ts')).importImage,
  },
  {
    name: 'image stage',
    summary: "Send an image archive to every node's containerd over SSH",
    operands: '<file>',
    settings: ['node', 'sshUser', 'sshKey', 'acceptNewHostKeys', 'online', ...TARGET, ...CHANGING],
    load: async () => (await import('../actions/image.ts')).stageImage,
  },
  {
    name: 'status',
    summary: 'Show how the cluster, the agent and the components are',
    settings: [...TARGET, 'namespace'],
    load: async () => (await import('../actions/status.ts')).run,
  },
  {
    name: 'upgrade',
    aliases: ['update'],
    summary: 'Upgrade the agent, the components and k3s',
    settings: [
      ...INSTALLATION.filter((key) => key !== 'fresh'),
      'agentVersion',
      'k3sOnly',
      'backup',
      'force',
      ...CHANGING,
    ],
    load: async () => (await import('../actions/upgrade.ts')).run,
  },
  {
    name: 'backup',
    summary: "Save k3s's data, the settings and the agent's identity in one archive",
    settings: ['output', 'withVolumes', 'force', 'namespace', ...TARGET, ...CHANGING],
    load: async () => (await import('../actions/backup.ts')).run,
  },
  {
    name: 'restore',
    summary: 'Bring a cluster back from a backup, on this host',
    operands: '<file>',
    settings: [
      ...(['force', 'nodeIp', 'publicAddress', 'joinToken', 'token', 'verify', 'skipCheck'] as const),
      ...TARGET,
      ...DOWNLOADS,
      ...CHANGING,
    ],
    load: async () => (await import('../actions/restore.ts')).run,
  },
  {
    name: 'diagnostics',
    summary: 'Gather what is needed to find a fault, without secrets',
    settings: ['output', 'force', 'namespace', ...TARGET],
    load: async () => (await import('../actions/diagnostics.ts')).run,
  },
  ...BUNDLE_COMMANDS,
  {
    name: 'uninstall',
    summary: 'Remove the agent and monitoring, or the cluster too',
    settings: [
      ...keysOf(REMOVAL_SETTINGS),
      'agentVia',
      'namespace',
      'monitoringNamespace',
      ...TARGET,
      ...DOWNLOADS,
      ...CHANGING,
    ],
    load: async () => (await import('../actions/uninstall.ts')).run,
  },
  {
    name: 'data list',
    summary: 'List the data that an uninstall kept',
    settings: TARGET,
    load: async () => (await import('../actions/data.ts')).list,
  },
  {
    name: 'data purge',
    summary: 'Erase kept data',
    operands: '[name]',
    settings: ['force', ...TARGET, ...CHANGING],
    load: async () => (await import('../actions/data.ts')).purge,
  },
  {
    name: 'render',
    summary: "Print the agent's manifests",
    settings: ['clusterName', 'apiUrl', 'agentImage', 'namespace', 'logLevel', 'ingressSync', 'autoInstall', 'caFile'],
    load: async () => (await import('../actions/render.ts')).run,
  },
  {
    name: 'app list',
    summary: "List the apps, or one app's inputs",
    operands: '[name|file]',
    settings: TARGET,
    legacy: true,
    load: async () => (await import('./commands/app-list.ts')).run,
  },
  {
    name: 'app install',
    summary: 'Check, install and verify an app or a recipe',
    operands: '<name|file...>',
    settings: [...APP_INSTALL, 'acceptNewHostKeys', 'skipCheck', 'online', ...TARGET, ...DOWNLOADS, ...CHANGING],
    legacy: true,
    load: async () => (await import('./commands/app-install.ts')).run,
  },
  {
    name: 'app render',
    summary: "Print an app's manifests, or its objects for Flux or Argo CD",
    operands: '<name|file>',
    settings: ['format', 'set', 'values', ...DOWNLOADS],
    legacy: true,
    load: async () => (await import('./commands/app-render.ts')).run,
  },
  {
    name: 'app uninstall',
    summary: 'Remove an app, keeping its CRDs and data',
    operands: '<name|file>',
    settings: ['purge', 'force', 'skipCheck', ...TARGET, ...DOWNLOADS, ...CHANGING],
    legacy: true,
    load: async () => (await import('./commands/app-uninstall.ts')).run,
  },
  {
    name: 'completion',
    summary: 'Print the completion script for bash, zsh or fish',
    operands: '<shell>',
    settings: [],
    load: async () => (await import('./completion/scripts.ts')).run,
  },
];
