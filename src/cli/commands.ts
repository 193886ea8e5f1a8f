import type { Command } from './command.ts';
import { CHANGING, INSTALLATION } from './setting-groups.ts';

export const DEFAULT_COMMAND = 'install';

export const COMMANDS: Command[] = [
  {
    name: 'install',
    summary: 'Make or reuse a cluster, and deploy the agent',
    settings: [...INSTALLATION, 'nodeType', 'server', 'joinToken', ...CHANGING],
    load: () => import('./commands/install.ts'),
  },
  {
    name: 'check',
    summary: 'Find what would go wrong, changing nothing',
    settings: [...INSTALLATION, 'fix', ...CHANGING],
    load: () => import('./commands/check.ts'),
  },
  {
    name: 'render',
    summary: "Print the agent's manifests",
    settings: ['clusterName', 'apiUrl', 'agentImage', 'namespace', 'logLevel', 'ingressSync', 'autoInstall', 'caFile'],
    load: () => import('./commands/render.ts'),
  },
];
