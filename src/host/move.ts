import { rename, stat, symlink } from 'node:fs/promises';
import { dirname } from 'node:path';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import { removeTree } from './delete.ts';
import { run } from './exec.ts';
import { readMounts } from './facts/disks.ts';
import { exists, holdsFiles, ifPresent, makeDirectory, syncPath } from './files.ts';

export const unfinishedCopyOf = (path: string): string => `${path}.partial`;
/**
 * The source is renamed to this when its copy is complete and synced, so that a half-deleted source is never mistaken
 * for the data.
 */
const copiedSourceOf = (path: string): string => `${path}.moved`;
const remove = (path: string): Promise<void> => removeTree(path, { recorded: [path] });

/**
 * Moves a directory completely or not at all, so that a kill, a power failure or a full disk loses no data. Nothing is
 * overwritten.
 */
export async function moveDirectory(from: string, to: string, signal: AbortSignal): Promise<void> {
  await settleMove(from, to, signal);
  if (!(await exists(from)) || (await isLinked(from, to))) return;
  await makeDirectory(dirname(to), { mode: 0o700 });
  try {
    return await rename(from, to);
  } catch (error) {
    if (!['EXDEV', 'EBUSY'].includes(codeOf(error) ?? '')) throw error;
  }
  const partial = unfinishedCopyOf(to);
  try {
    // cp keeps owners, hard links and extended attributes, which databases rely on.
    await run(['cp', '-a', '--', from, partial], { signal });
    await flushFileSystems([dirname(to)], signal);
  } catch (error) {
    await remove(partial);
    throw error;
  }
  if (await isMountPoint(from)) return rename(partial, to);
  await rename(from, copiedSourceOf(from));
  await settleMove(from, to, signal);
}

/** Undoes a move with a symbolic link at the old path, if the directory is no longer there. */
export async function linkBack(from: string, to: string, signal: AbortSignal): Promise<void> {
  await settleMove(from, to, signal);
  if ((await exists(from)) || !(await exists(to))) return;
  await makeDirectory(dirname(from));
  await symlink(to, from);
  await syncPath(dirname(from));
}

/** Recovers from a move that was interrupted at any point, so that the data is in exactly one of the two places. */
async function settleMove(from: string, to: string, signal: AbortSignal): Promise<void> {
  const [partial, copied] = [unfinishedCopyOf(to), copiedSourceOf(from)];
  if (await exists(copied)) {
    await syncPath(dirname(from));
    if (!(await exists(to))) await rename(partial, to);
    await flushFileSystems([dirname(to)], signal);
    await remove(copied);
  }
  if (await exists(partial)) await remove(partial);
  if (!(await exists(from)) || !(await exists(to)) || (await isLinked(from, to))) return;
  // A mount point cannot be renamed, so it remains the original and the copy is removed.
  if (await isMountPoint(from)) return remove(to);
  if (!(await holdsFiles(from))) return remove(from);
  throw new SlipwayError('volume-conflict', `A volume was moved to ${to}, and there are files in ${from} again.`, {
    evidence: 'A pod has probably written there since the move.',
    fix: 'Put all the files that you need into one of the two directories, move the other directory elsewhere, and run the same command.',
  });
}

/** Whether both paths are the same directory, through a symbolic link or a bind mount. */
async function isLinked(from: string, to: string): Promise<boolean> {
  const [one, other] = await Promise.all([from, to].map((path) => ifPresent(stat(path, { bigint: true }))));
  return !!one && one.dev === other?.dev && one.ino === other.ino;
}

async function isMountPoint(path: string): Promise<boolean> {
  return (await readMounts()).some((mount) => mount.path === path);
}

/** Syncs the file systems that contain `paths`, so that data written by another process survives a power failure. */
export async function flushFileSystems(paths: string[], signal: AbortSignal): Promise<void> {
  await run(['sync', '-f', ...paths], { signal });
}
