import type { Command } from './command.ts';
import { APP_COMMANDS } from './commands/apps.ts';
import { BACKUP_COMMANDS } from './commands/backups.ts';
import { BUNDLE_COMMANDS } from './commands/bundles.ts';
import { CLUSTER_COMMANDS } from './commands/cluster.ts';
import { EVERYDAY_COMMANDS } from './commands/everyday.ts';
import { NODE_COMMANDS } from './commands/nodes.ts';

const COMPLETION: Command = {
  name: 'completion',
  summary: 'Print the completion script for bash, zsh or fish',
  operands: '<shell>',
  settings: [],
  load:
    async () =>
    async (_caller, [shell]) =>
      (await import('./completion.ts')).complete(COMMANDS, shell),
};

/** The commands under their headings in `slipway --help`. */
export const COMMANDS_BY_TASK: Record<string, Command[]> = {
  'Install and maintain a cluster': CLUSTER_COMMANDS,
  'Use a cluster': EVERYDAY_COMMANDS,
  'Nodes and fleets': NODE_COMMANDS,
  'Backups and data': BACKUP_COMMANDS,
  'Apps and manifests': APP_COMMANDS,
  'Offline hosts': BUNDLE_COMMANDS,
  Other: [COMPLETION],
};

export const COMMANDS: Command[] = Object.values(COMMANDS_BY_TASK).flat();
