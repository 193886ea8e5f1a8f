// Finds the backup or the repository that a command line refers to.

import { constants } from 'node:fs';
import { access } from 'node:fs/promises';
import { join } from 'node:path';
import { installedRole } from '../distros/k3s/layout.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { codeOf, usageError } from '../engine/errors.ts';
import { hasTimer } from '../host/timer.ts';
import { locateKnown } from '../target/name.ts';
import { openTarget } from '../target/open.ts';
import { K3S } from '../target/select.ts';
import { findRepository, withRepository } from './repository/access.ts';
import { Restic } from './repository/restic.ts';
import {
  chooseSnapshot,
  isSnapshotName,
  listSnapshots,
  readSnapshotOwner,
  type Snapshot,
  type SnapshotOwner,
  snapshotWarnings,
} from './repository/snapshots.ts';
import { BACKUP_TIMER, withSchedule } from './schedule/saved.ts';
import { archiveSource, type BackupSource, snapshotSource } from './source.ts';

interface RepositoryContents {
  caller: Caller;
  restic: Restic;
  snapshots: Snapshot[];
  /** The cluster that --name selects, or else this host if it is a k3s node. */
  own?: SnapshotOwner;
}

/**
 * Becomes root if the backups belong to root: on a k3s host, or if `needsRoot` is set. `mayBeNew` is for a restore,
 * whose --name may be the name of a cluster that does not exist yet.
 */
export async function readRepository(
  given: Caller,
  { needsRoot = false, mayBeNew = false } = {},
): Promise<RepositoryContents> {
  const scheduled = await withSchedule(given);
  const repository = await findRepository(scheduled, { mayAsk: true });
  if (!repository) {
    const dropped = given.startedUnderSudo
      ? ' sudo does not pass on your environment variables, so run Slipway without sudo.'
      : '';
    throw usageError(
      'bad-usage',
      'No backup or repository was specified.',
      `Pass --repository URL, or set RESTIC_REPOSITORY. \`restore\` and \`backup verify\` also accept the path of an archive.${dropped}`,
    );
  }
  const caller = withRepository(given, repository);
  const { address } = repository;
  const named = given.settings.name && !mayBeNew ? await locateKnown(given.settings) : undefined;
  const ref = named && named.type !== 'k3s' ? named : installedRole() && K3S;
  if (needsRoot || ref === K3S) await caller.requireRoot('k3s needs root');
  if (address.startsWith('/') && (await access(join(address, 'config'), constants.R_OK).catch(codeOf)) === 'EACCES')
    await caller.requireRoot(`Only root can read ${address}`);
  const target = ref && (await openTarget(withoutLocks(scheduled), ref));
  const restic = await Restic.of(repository, target?.settings ?? scheduled.settings, caller);
  const snapshots = await listSnapshots(restic, caller.signal);
  return { caller, restic, snapshots, own: target && (await readSnapshotOwner(target, true)) };
}

/** `operand` is the path of an archive or the ID of a snapshot. Continue with the caller that this returns. */
export async function findBackup(
  given: Caller,
  operand: string | undefined,
  options: { needsRoot?: boolean; mayBeNew?: boolean; expectsOwn?: boolean } = {},
): Promise<{ source: BackupSource; caller: Caller }> {
  if (operand !== undefined && !(await namesSnapshot(given, operand))) return archiveSource(given, operand);
  const { caller, restic, snapshots, own } = await readRepository(given, options);
  const snapshot = chooseSnapshot(snapshots, { name: operand?.trim(), own, address: restic.address });
  if (!operand || /latest/i.test(operand)) {
    // A restore checks the host separately, because the host may be partly restored.
    for (const text of snapshotWarnings(snapshot, snapshots, options.expectsOwn ? own : undefined))
      caller.warn('backup.choice', text);
  }
  return { source: await snapshotSource(restic, snapshot, caller.signal), caller };
}

/** RESTIC_REPOSITORY may be set for other tools, so it does not prevent restoring from a file. */
async function namesSnapshot({ settings, sources }: Caller, operand: string): Promise<boolean> {
  if (sources.repository?.source === 'flag') return true;
  const isFile = await access(operand).then(
    () => true,
    () => false,
  );
  const hasRepository = !!(settings.repository ?? process.env.RESTIC_REPOSITORY_FILE) || (await hasTimer(BACKUP_TIMER));
  return !isFile && hasRepository && isSnapshotName(operand.trim());
}
