// What a backup or a restore leaves while it runs, and how that is cleared away, by the same run or by the next.

import {
  backupStaging,
  closeEntry,
  closeRestore,
  draftNote,
  findEntry,
  type RestoreEntry,
  restoreStaging,
} from '../distros/journal.ts';
import type { Receipt } from '../engine/receipt.ts';
import { removePartial } from '../host/archive.ts';
import { removeTree } from '../host/delete.ts';
import { readText, removeFile } from '../host/files.ts';
import { userBehindRoot } from '../host/user.ts';
import { dropUnpacked } from './volumes.ts';

/** The copies are large and hold secrets, and the archive has a name with a date that no later run would write to. */
export async function closeBackup(receipt: Receipt): Promise<void> {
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
  for (const folder of volumeFolders) await dropUnpacked(folder);
  if (stage === 'unpacking') await closeRestore(receipt);
}
