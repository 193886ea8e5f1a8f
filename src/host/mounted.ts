import { realpath, rm } from 'node:fs/promises';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { withTimeout } from '../engine/wait.ts';
import { exec } from './exec.ts';
import { readMounts } from './facts/mounts.ts';

const UNMOUNT_WITHIN_MS = 10_000;

/** The mount points below these folders, the deepest first. A folder that is itself one is not listed. */
export async function mountsBelow(folders: string[]): Promise<string[]> {
  const real = await Promise.all(folders.map((folder) => realpath(folder).catch(() => folder)));
  const points = (await readMounts()).map(({ path }) => path);
  return points
    .filter((point) => real.some((folder) => point.startsWith(`${folder}/`)))
    .sort()
    .reverse();
}

/** Tries each with a deadline, since a dead NFS server never answers. Throws if any is still mounted. */
export async function requireUnmounted(
  folders: string[],
  { signal, progress }: Activity,
  spare?: (point: string) => boolean,
): Promise<void> {
  const mounted = async (): Promise<string[]> => (await mountsBelow(folders)).filter((point) => !spare?.(point));
  for (const point of await mounted()) {
    progress(`Unmounting ${point}`);
    const deadline = withTimeout(UNMOUNT_WITHIN_MS, signal);
    // A process stuck in the kernel outlives SIGKILL, so its end is not waited for.
    const gaveUp = new Promise((resolve) => deadline.addEventListener('abort', resolve, { once: true }));
    await Promise.race([exec(['umount', point], { signal: deadline }).catch(() => {}), gaveUp]);
    signal.throwIfAborted();
  }
  const left = await mounted();
  if (left.length > 0) throw stillMounted(left);
}

function stillMounted(points: string[]): SlipwayError {
  return new SlipwayError(
    'still-mounted',
    'Something is still mounted in a folder that is to go, so nothing in it was deleted.',
    {
      evidence: points.join('\n'),
      fix: 'Unmount it (`umount PATH`; `umount -l PATH` if its server is gone), then run the same command.',
    },
  );
}

/** Deletes a tree, unless anything is mounted in it. */
export async function removeTree(path: string): Promise<void> {
  const points = await mountsBelow([path]);
  if (points.length > 0) throw stillMounted(points);
  await rm(path, { recursive: true, force: true }).catch((error) => {
    // The folder is itself a mount point: it is empty now, and stays.
    if (error.code !== 'EBUSY') throw error;
  });
}
