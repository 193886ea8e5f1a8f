import { rename, stat, symlink } from 'node:fs/promises';
import { dirname } from 'node:path';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import { removeTree } from './delete.ts';
import { run } from './exec.ts';
import { readMounts } from './facts/disks.ts';
import { exists, holdsFiles, ifPresent, makeDirectory, syncPath } from './files.ts';

export const unfinishedCopyOf = (path: string): string => `${path}.partial`;
/** The source gets this name once its copy is whole and on the disk, so that half of it never passes for the data. */
const copiedSourceOf = (path: string): string => `${path}.moved`;
const remove = (path: string): Promise<void> => removeTree(path, { recorded: [path] });

/** Moves a directory whole or not at all, so that no kill, power cut or full disk loses anything. Nothing is overwritten. */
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

/** Takes a move back, by a link at the old path where the directory has left it. */
export async function linkBack(from: string, to: string, signal: AbortSignal): Promise<void> {
  await settleMove(from, to, signal);
  if ((await exists(from)) || !(await exists(to))) return;
  await makeDirectory(dirname(from));
  await symlink(to, from);
  await syncPath(dirname(from));
}

/** From any point at which a move was stopped, leaves the bytes in just one of the two places. */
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
  // A mount point cannot be renamed, so it stays the original.
  if (await isMountPoint(from)) return remove(to);
  if (!(await holdsFiles(from))) return remove(from);
  throw new SlipwayError('volume-conflict', `A volume was moved to ${to}, and there are files in ${from} again.`, {
    evidence: 'A pod has probably written there since the move.',
    fix: 'Put all that you need into one of the two, move the other away, and run the same command.',
  });
}

/** By a symbolic link or by a bind mount. */
async function isLinked(from: string, to: string): Promise<boolean> {
  const [one, other] = await Promise.all([from, to].map((path) => ifPresent(stat(path, { bigint: true }))));
  return !!one && one.dev === other?.dev && one.ino === other.ino;
}

async function isMountPoint(path: string): Promise<boolean> {
  return (await readMounts()).some((mount) => mount.path === path);
}

/** Writes out the file systems that hold `paths`, so that what another program put there survives a power cut. */
export async function flushFileSystems(paths: string[], signal: AbortSignal): Promise<void> {
  await run(['sync', '-f', ...paths], { signal });
}
