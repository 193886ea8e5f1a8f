// What a backup or a restore leaves while it runs, and how that is cleared away, by the same run or by the next.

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

/** `entry` is left out for a cluster that has no journal. Returns the empty directory for the backup's copies. */
export async function openBackup(receipt: Receipt, entry: BackupEntry | undefined): Promise<string> {
  if (entry) await writeEntry(receipt, 'backup', entry);
  await removeTree(backupStaging(), 'own');
  await makeDirectory(cacheDirectory());
  await makeDirectory(backupStaging(), { mode: 0o700 });
  return backupStaging();
}

/** The copies are large and hold secrets, and the archive has a name with a date that no later run would write to. */
export async function closeBackup(receipt: Receipt): Promise<void> {
  await thawLeftovers();
  const entry = findEntry(receipt, 'backup') ?? { output: await readText(draftNote()), owner: userBehindRoot() };
  // Its disk may be gone or read-only by now, which must not stop this run.
  if (entry.output) await removePartial(entry.output, entry.owner).catch(() => {});
  await removeTree(backupStaging(), 'own');
  await removeFile(draftNote());
  await closeEntry(receipt, 'backup');
}

/** Removes what was unpacked. A restore that has replaced nothing is thereby undone. */
export async function clearRestore(receipt: Receipt, { stage, volumeFolders }: RestoreEntry): Promise<void> {
  await removeTree(restoreStaging(), 'own');
  for (const directory of volumeFolders) await dropUnpacked(directory);
  if (stage === 'unpacking') await closeRestore(receipt);
}
