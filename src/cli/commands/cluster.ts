import { JOIN_SETTINGS } from '../../settings/table/cluster.ts';
import { REMOVAL_SETTINGS } from '../../settings/table/run.ts';
import { CHANGING, DOWNLOADS, INSTALLATION, keysOf, TARGET } from '../../settings/table.ts';
import type { Command } from '../command.ts';
import { APP_INSTALL } from './apps.ts';

export const CLUSTER_COMMANDS: Command[] = [
  {
    name: 'install',
    summary: 'Create, adopt, reconfigure or repair a cluster, and deploy the PipeOps agent and monitoring',
    settings: [...INSTALLATION, ...keysOf(JOIN_SETTINGS), 'app', ...APP_INSTALL, 'resetSettings', ...CHANGING],
    load: async () => (await import('../../actions/install.ts')).run,
  },
  {
    name: 'detect',
    summary: 'Describe this host, and recommend a distribution',
    settings: [
      'clusterType',
      'autoDetect',
      'macosClusterDefault',
      'allowDevClustersAsRoot',
      'minikubeDriver',
      'dataDir',
    ],
    load: async () => (await import('../../actions/detect.ts')).run,
  },
  {
    name: 'check',
    summary: 'Run the preflight checks, without changing anything',
    settings: [...INSTALLATION, 'fix', ...CHANGING],
    load: async () => (await import('../../actions/check.ts')).run,
  },
  {
    name: 'status',
    summary: 'Show the health of the cluster and what is installed',
    settings: [...TARGET, 'namespace'],
    load: async () => (await import('../../actions/status.ts')).run,
  },
  {
    name: 'config',
    summary: 'Show each setting in force, and where it came from',
    settings: [...INSTALLATION, ...keysOf(JOIN_SETTINGS), 'resetSettings'],
    load: async () => (await import('../../actions/config.ts')).run,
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
    load: async () => (await import('../../actions/upgrade.ts')).run,
  },
  {
    name: 'alert test',
    summary: 'Send a test alert, and report whether it was delivered',
    settings: [...TARGET, 'dryRun'],
    load: async () => (await import('../../actions/alert.ts')).test,
  },
  {
    name: 'diagnostics',
    summary: 'Collect logs and state for debugging, without secrets',
    settings: ['output', 'force', 'namespace', ...TARGET],
    load: async () => (await import('../../actions/diagnostics.ts')).run,
  },
  {
    name: 'renew',
    summary: "Renew k3s's certificates on this host if they are due, and your kubeconfig entry",
    settings: ['name', ...CHANGING],
    load: async () => (await import('../../actions/renew.ts')).run,
  },
  {
    name: 'uninstall',
    summary: 'Remove the agent and monitoring, or the cluster too',
    settings: [
      ...keysOf(REMOVAL_SETTINGS),
      'skipCheck',
      'agentVia',
      'namespace',
      'monitoringNamespace',
      ...TARGET,
      ...DOWNLOADS,
      ...CHANGING,
    ],
    load: async () => (await import('../../actions/uninstall.ts')).run,
  },
];
