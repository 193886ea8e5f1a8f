import { JOIN_SETTINGS } from '../settings/table/cluster.ts';
import { REMOVAL_SETTINGS } from '../settings/table/run.ts';
import { keysOf } from '../settings/table.ts';
import { BUNDLE_COMMANDS } from './bundle/commands.ts';
import type { Command } from './command.ts';
import { DAY_TWO_COMMANDS } from './daytwo/commands.ts';
import { FLEET_COMMANDS } from './fleet/commands.ts';
import { JOIN_COMMANDS } from './join/commands.ts';
import { CHANGING, DOWNLOADS, INSTALLATION, TARGET } from './setting-groups.ts';

export const DEFAULT_COMMAND = 'install';

const APP_INSTALL = ['set', 'values', 'withPrerequisites', 'adopt'] as const;

export const COMMANDS: Command[] = [
  {
    name: 'install',
    summary: 'Make or reuse a cluster, and deploy the agent',
    settings: [...INSTALLATION, ...keysOf(JOIN_SETTINGS), 'app', ...APP_INSTALL, ...CHANGING],
    load: () => import('./commands/install.ts'),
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
    load: () => import('./commands/detect.ts'),
  },
  {
    name: 'check',
    summary: 'Find what would go wrong, changing nothing',
    settings: [...INSTALLATION, 'fix', ...CHANGING],
    load: () => import('./commands/check.ts'),
  },
  ...JOIN_COMMANDS,
  ...FLEET_COMMANDS,
  {
    name: 'add-worker',
    summary: 'Add a worker node to a k3d or minikube cluster',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: () => import('./commands/add-worker.ts'),
  },
  {
    name: 'image import',
    summary: 'Load an image archive into the nodes on this host',
    operands: '<file>',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: () => import('./commands/image-import.ts'),
  },
  {
    name: 'image stage',
    summary: "Send an image archive to every node's containerd over SSH",
    operands: '<file>',
    settings: ['node', 'sshUser', 'sshKey', 'acceptNewHostKeys', 'online', ...TARGET, ...CHANGING],
    load: () => import('./commands/image-stage.ts'),
  },
  {
    name: 'status',
    summary: 'Show how the cluster, the agent and the components are',
    settings: [...TARGET, 'namespace'],
    load: () => import('./commands/status.ts'),
  },
  ...DAY_TWO_COMMANDS,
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
    load: () => import('./commands/uninstall.ts'),
  },
  {
    name: 'data list',
    summary: 'List the data that an uninstall kept',
    settings: TARGET,
    load: () => import('./commands/data-list.ts'),
  },
  {
    name: 'data purge',
    summary: 'Erase kept data',
    operands: '[name]',
    settings: ['force', ...TARGET, ...CHANGING],
    load: () => import('./commands/data-purge.ts'),
  },
  {
    name: 'render',
    summary: "Print the agent's manifests",
    settings: ['clusterName', 'apiUrl', 'agentImage', 'namespace', 'logLevel', 'ingressSync', 'autoInstall', 'caFile'],
    load: () => import('./commands/render.ts'),
  },
  {
    name: 'app list',
    summary: "List the apps, or one app's inputs",
    operands: '[name|file]',
    settings: TARGET,
    load: () => import('./commands/app-list.ts'),
  },
  {
    name: 'app install',
    summary: 'Check, install and verify an app or a recipe',
    operands: '<name|file...>',
    settings: [...APP_INSTALL, 'acceptNewHostKeys', 'skipCheck', 'online', ...TARGET, ...DOWNLOADS, ...CHANGING],
    load: () => import('./commands/app-install.ts'),
  },
  {
    name: 'app render',
    summary: "Print an app's manifests, or its objects for Flux or Argo CD",
    operands: '<name|file>',
    settings: ['format', 'set', 'values', ...DOWNLOADS],
    load: () => import('./commands/app-render.ts'),
  },
  {
    name: 'app uninstall',
    summary: 'Remove an app, keeping its CRDs and data',
    operands: '<name|file>',
    settings: ['purge', 'force', 'skipCheck', ...TARGET, ...DOWNLOADS, ...CHANGING],
    load: () => import('./commands/app-uninstall.ts'),
  },
  {
    name: 'completion',
    summary: 'Print the completion script for bash, zsh or fish',
    operands: '<shell>',
    settings: [],
    load: () => import('./commands/completion.ts'),
  },
];
