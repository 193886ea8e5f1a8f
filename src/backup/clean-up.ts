// The temporary files of a backup or a restore, and their cleanup by the same run or by the next.

import {
  type BackupEntry,
  backupStaging,
  closeEntry,
  closeRestore,
  draftNote,
  findEntry,
  type RestoreEntry,
  restoreStaging,
  writeEntry,
} from '../distros/journal.ts';
import type { Receipt } from '../engine/receipt.ts';
import { removeTree } from '../host/delete.ts';
import { makeDirectory, readText, removeFile } from '../host/files.ts';
import { removePartial } from '../host/partial.ts';
import { cacheDirectory } from '../host/paths.ts';
import { userBehindRoot } from '../host/user.ts';
import { thawLeftovers } from './freeze.ts';
import { dropUnpacked } from './volumes.ts';

/** Returns the empty staging directory for the backup. `entry` is undefined for a cluster that has no journal. */
export async function openBackup(receipt: Receipt, entry: BackupEntry | undefined): Promise<string> {
  if (entry) await writeEntry(receipt, 'backup', entry);
  await removeTree(backupStaging(), 'own');
  await makeDirectory(cacheDirectory());
  await makeDirectory(backupStaging(), { mode: 0o700 });
  return backupStaging();
}

/**
 * The copies must be removed because they are large and contain secrets. A partial archive has a date in its name, so
 * no later run would overwrite it.
 */
export async function closeBackup(receipt: Receipt): Promise<void> {
  await thawLeftovers();
  const entry = findEntry(receipt, 'backup') ?? { output: await readText(draftNote()), owner: userBehindRoot() };
  // The archive's disk may be unmounted or read-only by now, which must not stop this run.
  if (entry.output) await removePartial(entry.output, entry.owner).catch(() => {});
  await removeTree(backupStaging(), 'own');
  await removeFile(draftNote());
  await closeEntry(receipt, 'backup');
}

/** Removes the unpacked files. If the restore has not replaced anything yet, this undoes it completely. */
export async function clearRestore(receipt: Receipt, { stage, volumeFolders }: RestoreEntry): Promise<void> {
  await removeTree(restoreStaging(), 'own');
  for (const directory of volumeFolders) await dropUnpacked(directory);
  if (stage === 'unpacking') await closeRestore(receipt);
}
