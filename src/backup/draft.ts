import { join } from 'node:path';
import { partialOf } from '../host/archive.ts';
import { readText, removeFile, writeAtomically } from '../host/files.ts';
import { cacheFolder } from '../host/paths.ts';

/**
 * Notes where `write` puts its archive, and removes the unfinished one of a run that was killed. That one is large,
 * holds secrets, and has a name with a date that no later run would write to.
 */
export async function replacingDraft(path: string, write: () => Promise<void>): Promise<void> {
  const note = join(cacheFolder(), 'backup-draft');
  const earlier = await readText(note);
  // Its disk may be gone or read-only by now, which must not stop this backup.
  if (earlier) await removeFile(partialOf(earlier)).catch(() => {});
  await writeAtomically(note, path);
  try {
    await write();
  } finally {
    await removeFile(note);
  }
}
