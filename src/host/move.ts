import { realpath, rename, symlink } from 'node:fs/promises';
import { dirname } from 'node:path';
import { codeOf } from '../engine/errors.ts';
import { removeTree } from './delete.ts';
import { run } from './exec.ts';
import { exists, ifPresent, makeFolder, removeIfEmpty } from './files.ts';

/** Whether there is anything at `from` that is not just a link to `to`. */
async function needsMoving(from: string, to: string): Promise<boolean> {
  const [source, target] = await Promise.all([from, to].map((path) => ifPresent(realpath(path))));
  return !!source && source !== target;
}

/** Moves a folder whole or not at all, so that no kill, power cut or full disk loses anything. Nothing is overwritten. */
export async function moveFolder(from: string, to: string, signal: AbortSignal): Promise<void> {
  if (!(await needsMoving(from, to))) return;
  await makeFolder(dirname(to), { mode: 0o700 });
  if (await exists(to)) await rename(to, `${to}.older-${Date.now()}`);
  try {
    return await rename(from, to);
  } catch (error) {
    if (!['EXDEV', 'EBUSY'].includes(codeOf(error) ?? '')) throw error;
  }
  const partial = `${to}.partial`;
  const copies = { recorded: [partial, `${from}.moved`] };
  await removeTree(partial, copies);
  try {
    // cp keeps owners, hard links and extended attributes, which databases rely on.
    await run(['cp', '-a', '--', from, partial], { signal });
    await flushFileSystems([partial], signal);
  } catch (error) {
    await removeTree(partial, copies);
    throw error;
  }
  await rename(partial, to);
  await flushFileSystems([to], signal);
  // Renamed first, so that a half-deleted folder never passes for the data. A mount point cannot be, and stays.
  await rename(from, `${from}.moved`).then(
    () => removeTree(`${from}.moved`, copies),
    () => {},
  );
}

/** Makes a folder that was moved reachable at its old path, unless something else is there. */
export async function linkBack(from: string, to: string): Promise<void> {
  await removeIfEmpty(from);
  if ((await exists(from)) || !(await exists(to))) return;
  await makeFolder(dirname(from));
  await symlink(to, from);
}

/** Writes out the file systems that hold `paths`, so that what another program put there survives a power cut. */
export async function flushFileSystems(paths: string[], signal: AbortSignal): Promise<void> {
  await run(['sync', '-f', ...paths], { signal });
}
