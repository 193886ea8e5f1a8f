// The file in which an archive is written before it gets its name, and how one that a killed run left is found again.

import { writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { log } from '../engine/log.ts';
import { makeScratch } from './delete.ts';
import type { User } from './facts/types.ts';
import { readText, removeFile } from './files.ts';
import { UsersFile } from './users-files.ts';

const NOTE = 'archive.json';
export const partialOf = (path: string): string => `${path}.partial`;

/** Removes what a killed `writeArchive` left. */
export async function removePartial(path: string, owner?: User): Promise<void> {
  const theirs = owner && UsersFile.at(partialOf(path), owner);
  return theirs ? theirs.unlink() : removeFile(partialOf(path));
}

/** The same, for the archive that a dead run has noted in its scratch directory. */
export async function removeNotedPartial(scratch: string): Promise<void> {
  const note = await readText(join(scratch, NOTE));
  if (!note) return;
  const { path, owner } = JSON.parse(note) as { path: string; owner?: User };
  await removePartial(path, owner);
}

/** Returns the way to drop the note. An archive is still written where the temporary directory is full. */
export function notePartial(path: string, owner?: User): () => void {
  let scratch: ReturnType<typeof makeScratch> | undefined;
  try {
    scratch = makeScratch(join(tmpdir(), 'slipway-'));
    writeFileSync(join(scratch.path, NOTE), JSON.stringify({ path: resolve(path), owner }));
  } catch (error) {
    log(`The draft of ${path} could not be noted: ${error}`);
  }
  return () => scratch?.remove();
}
