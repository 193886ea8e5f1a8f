import { CHANGING, DOWNLOADS, TARGET } from '../../settings/table.ts';
import type { Command } from '../command.ts';

const CLIENT = [...TARGET, 'mirror', 'caFile'] as const;

export const EVERYDAY_COMMANDS: Command[] = [
  {
    name: 'list',
    summary: 'List the clusters that this host knows, with their state',
    settings: ['name', 'clusterType'],
    load: async () => (await import('../../actions/list.ts')).run,
  },
  {
    name: 'stop',
    summary: 'Stop a cluster on this host, keeping its data',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../../actions/stop-start.ts')).stop,
  },
  {
    name: 'start',
    summary: 'Start a cluster that is stopped',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../../actions/stop-start.ts')).start,
  },
  {
    name: 'kubectl',
    summary: 'Run kubectl on the cluster',
    operands: '[args...]',
    passesArguments: true,
    settings: [...CLIENT, 'kubectlVersion'],
    load: async () => (await import('../../actions/kubectl.ts')).kubectl,
  },
  {
    name: 'helm',
    summary: 'Run Helm on the cluster',
    operands: '[args...]',
    passesArguments: true,
    settings: [...CLIENT, 'helmVersion'],
    load: async () => (await import('../../actions/kubectl.ts')).helm,
  },
  {
    name: 'kubeconfig',
    summary: 'Print a kubeconfig that works from another machine',
    settings: ['address', 'kubeconfigOutput', 'force', ...TARGET, ...CHANGING],
    load: async () => (await import('../../actions/kubeconfig.ts')).run,
  },
  {
    name: 'dashboard',
    summary: 'Port-forward Grafana to localhost, and show its login',
    settings: ['port', 'monitoringNamespace', ...CLIENT, 'kubectlVersion'],
    load: async () => (await import('../../actions/dashboard.ts')).run,
  },
  {
    name: 'image import',
    summary: 'Load an image from Docker or Podman, an archive, or - for standard input, into the nodes on this host',
    operands: '<image|file>',
    settings: [...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../../actions/image.ts')).importImage,
  },
  {
    name: 'image stage',
    summary: "Send an image archive to every node's containerd over SSH",
    operands: '<file>',
    settings: ['node', 'sshUser', 'sshKey', 'acceptNewHostKeys', 'online', ...TARGET, ...CHANGING],
    load: async () => (await import('../../actions/image.ts')).stageImage,
  },
];
