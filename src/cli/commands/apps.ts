import { CHANGING, DOWNLOADS, TARGET } from '../../settings/table.ts';
import type { Command } from '../command.ts';

export const APP_INSTALL = ['set', 'values', 'withPrerequisites', 'adopt'] as const;

export const APP_COMMANDS: Command[] = [
  {
    name: 'app list',
    summary: "List the apps, or one app's inputs",
    operands: '[name|file]',
    settings: TARGET,
    load: async () => (await import('../../actions/app.ts')).list,
  },
  {
    name: 'app install',
    summary: 'Check, install and verify an app or a recipe',
    operands: '<name|file...>',
    settings: [...APP_INSTALL, 'acceptNewHostKeys', 'skipCheck', 'online', ...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../../actions/app.ts')).install,
  },
  {
    name: 'app render',
    summary: "Print an app's manifests, or its objects for Flux or Argo CD",
    operands: '<name|file>',
    settings: ['format', 'set', 'values', 'yes', ...DOWNLOADS],
    load: async () => (await import('../../actions/app.ts')).render,
  },
  {
    name: 'app uninstall',
    summary: 'Remove an app, keeping its CRDs and data',
    operands: '<name|file>',
    settings: ['purge', 'force', 'skipCheck', ...TARGET, ...DOWNLOADS, ...CHANGING],
    load: async () => (await import('../../actions/app.ts')).uninstall,
  },
  {
    name: 'render',
    summary: "Print the agent's manifests",
    settings: ['clusterName', 'apiUrl', 'agentImage', 'namespace', 'logLevel', 'ingressSync', 'autoInstall', 'caFile'],
    load: async () => (await import('../../actions/render.ts')).run,
  },
];
