// Manages the temporary file of an archive that is being written, and finds such a file after its run was killed.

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

/** Removes the temporary archive whose path a killed run recorded in its temporary directory. */
export async function removeNotedPartial(scratch: string): Promise<void> {
  const note = await readText(join(scratch, NOTE));
  if (!note) return;
  const { path, owner } = JSON.parse(note) as { path: string; owner?: User };
  await removePartial(path, owner);
}

/**
 * Records the archive's path, and returns a function that deletes the record. A full temporary directory does not stop
 * the archive.
 */
export function notePartial(path: string, owner?: User): () => void {
  let scratch: ReturnType<typeof makeScratch> | undefined;
  try {
    scratch = makeScratch(join(tmpdir(), 'slipway-'));
    writeFileSync(join(scratch.path, NOTE), JSON.stringify({ path: resolve(path), owner }));
  } catch (error) {
    log(`The temporary file of ${path} could not be recorded: ${error}`);
  }
  return () => scratch?.remove();
}
