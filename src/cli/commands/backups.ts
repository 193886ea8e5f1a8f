import { BACKUP_SETTINGS, REPOSITORY_SETTINGS } from '../../settings/table/backup.ts';
import { CHANGING, DOWNLOADS, keysOf, TARGET } from '../../settings/table.ts';
import type { Command } from '../command.ts';

export const BACKUP_COMMANDS: Command[] = [
  {
    name: 'backup',
    summary: 'Back up the cluster to a restic repository or an archive',
    settings: [
      'output',
      'withVolumes',
      'force',
      'namespace',
      ...keysOf(REPOSITORY_SETTINGS),
      ...keysOf(BACKUP_SETTINGS),
      ...TARGET,
      ...DOWNLOADS,
      ...CHANGING,
    ],
    load: async () => (await import('../../actions/backup.ts')).run,
  },
  {
    name: 'backup list',
    summary: 'List the backups in a repository',
    settings: [...keysOf(REPOSITORY_SETTINGS), 'name', ...DOWNLOADS],
    load: async () => (await import('../../actions/backup-inspect.ts')).list,
  },
  {
    name: 'backup verify',
    summary: 'Test a backup by restoring it to a temporary directory',
    operands: '[snapshot|file]',
    settings: [...keysOf(REPOSITORY_SETTINGS), 'withVolumes', 'name', ...DOWNLOADS],
    load: async () => (await import('../../actions/backup-inspect.ts')).verify,
  },
  {
    name: 'backup end-of-run',
    internal: true,
    summary: "Record the end of a scheduled backup that failed; the timer's service runs it",
    settings: [],
    load: async () => (await import('../../actions/backup-schedule.ts')).endOfRun,
  },
  {
    name: 'restore',
    summary: "Restore a cluster, or a worker's volumes, on this host",
    operands: '[file|snapshot]',
    settings: [
      ...(['force', 'nodeIp', 'nodeExternalIp', 'publicAddress', 'joinToken', 'token', 'verify', 'skipCheck'] as const),
      ...keysOf(REPOSITORY_SETTINGS),
      ...TARGET,
      ...DOWNLOADS,
      ...CHANGING,
    ],
    load: async () => (await import('../../actions/restore.ts')).run,
  },
  {
    name: 'data list',
    summary: 'List the data that an uninstall kept',
    settings: TARGET,
    load: async () => (await import('../../actions/data.ts')).list,
  },
  {
    name: 'data purge',
    summary: 'Delete kept data',
    operands: '[name]',
    settings: ['force', ...TARGET, ...CHANGING],
    load: async () => (await import('../../actions/data.ts')).purge,
  },
];
