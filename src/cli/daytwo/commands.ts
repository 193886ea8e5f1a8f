import type { Command } from '../command.ts';
import { CHANGING, DOWNLOADS, INSTALLATION, TARGET } from '../setting-groups.ts';

export const DAY_TWO_COMMANDS: Command[] = [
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
    load: () => import('../commands/upgrade.ts'),
  },
  {
    name: 'backup',
    summary: "Save k3s's data, the settings and the agent's identity in one archive",
    settings: ['output', 'withVolumes', 'force', 'namespace', ...TARGET, ...CHANGING],
    load: () => import('../commands/backup.ts'),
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
    load: () => import('../commands/restore.ts'),
  },
  {
    name: 'diagnostics',
    summary: 'Gather what is needed to find a fault, without secrets',
    settings: ['output', 'force', 'namespace', ...TARGET],
    load: () => import('../commands/diagnostics.ts'),
  },
];
