// Every recursive delete happens in this file, and requires evidence that the directory belongs to Slipway.

import { mkdtempSync, rmSync } from 'node:fs';
import { lstat, readdir, realpath, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { basename, dirname, join, resolve } from 'node:path';
import { withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { isAlive } from '../engine/pid.ts';
import type { Activity } from '../engine/plan.ts';
import { exec } from './exec.ts';
import { isWithin, readMounts } from './facts/disks.ts';
import { cacheDirectory, ROOT_STATE, stateDirectory } from './paths.ts';

/**
 * `own`: the path is in Slipway's state or cache directory, or in a temporary directory that this run created.
 * `reserved`: the path or its parent has a fixed name that only Slipway uses, such as `.slipway-restoring`. `recorded`:
 * the path is in a set that was derived from a record of what existed before.
 */
type Evidence = 'own' | 'reserved' | { recorded: string[] };

const RESERVED = /\/(\.slipway-[a-z]+|slipway(\/[^/]+)?)$/;
const UNMOUNT_WITHIN_MS = 10_000;
const scratchInUse = new Set<string>();

function requireEvidence(path: string, evidence: Evidence): void {
  const own = [stateDirectory(), ROOT_STATE, cacheDirectory(), ...scratchInUse];
  const holds =
    evidence === 'reserved'
      ? RESERVED.test(resolve(path))
      : (evidence === 'own' ? own : evidence.recorded).some((root) => isWithin(resolve(path), resolve(root)));
  if (!holds) throw new Error(`Cannot delete ${path}: there is no evidence that it belongs to Slipway`);
}

/** Deletes a directory tree, unless it is or contains a mount point. Symbolic links are not followed. */
export async function removeTree(path: string, evidence: Evidence): Promise<void> {
  requireEvidence(path, evidence);
  const points = await mountsIn([path]);
  if (points.length > 0) throw stillMounted(points);
  await rm(path, { recursive: true, force: true });
}

/** The command that deletes a tree on another host. */
export function removeCommand(path: string, evidence: Evidence): string[] {
  requireEvidence(path, evidence);
  return ['rm', '-rf', path];
}

/**
 * Returns the arguments for a container of `image` that empties a directory, without crossing into other file systems.
 */
export function emptyingContainer(path: string, evidence: Evidence, image: string): string[] {
  requireEvidence(path, evidence);
  const target = '/slipway-erase';
  const confined = ['--rm', '--pull=never', '--network=none', '--user=0', '--security-opt=label=disable'];
  const find = [target, '-xdev', '-mindepth', '1', '-delete'];
  return ['run', ...confined, `--volume=${path}:${target}`, '--entrypoint=find', image, ...find];
}

/** Removes the temporary directories that this user's killed runs left behind, because some contain credentials. */
export async function removeDeadScratch(first?: (scratch: string) => Promise<void>): Promise<void> {
  for (const parent of new Set([tmpdir(), '/tmp', cacheDirectory()])) {
    for (const name of await readdir(parent).catch(() => [])) {
      const [, prefix, pid] = /^(.+)-of-(\d+)-\w{6}$/.exec(name) ?? [];
      const isOurs = prefix && (parent === cacheDirectory() || /^slipway(-ssh)?$/.test(prefix));
      const path = join(parent, name);
      if (!isOurs || scratchInUse.has(path) || isAlive(Number(pid))) continue;
      const status = await lstat(path).catch(() => undefined);
      if (!status?.isDirectory() || status.uid !== process.getuid?.()) continue;
      await first?.(path).catch(() => {});
      await removeTree(path, { recorded: [path] }).catch(() => {});
    }
  }
}

/** Creates a private temporary directory, and returns a function that deletes it. Its name contains the process ID. */
export function makeScratch(prefix: string): { path: string; remove(): void } {
  const path = mkdtempSync(`${prefix}of-${process.pid}-`);
  scratchInUse.add(path);
  return {
    path,
    remove() {
      scratchInUse.delete(path);
      rmSync(path, { recursive: true, force: true });
    },
  };
}

/** The mount points at or below these paths, the deepest first. */
export async function mountsIn(paths: string[]): Promise<string[]> {
  // Only the parent is resolved, because a link is deleted as a link, and an unresponsive mount would block forever.
  const real = await Promise.all(
    paths.map(async (path) => join(await realpath(dirname(path)).catch(() => dirname(path)), basename(path))),
  );
  const points = (await readMounts()).map(({ path }) => path);
  return points
    .filter((point) => real.some((path) => isWithin(point, path)))
    .sort()
    .reverse();
}

/**
 * Unmounts each mount point with a timeout, because a dead NFS server never responds. Throws if any is still mounted.
 */
export async function requireUnmounted(paths: string[], { signal, progress }: Activity): Promise<void> {
  for (const point of await mountsIn(paths)) {
    progress(`Unmounting ${point}`);
    const deadline = withTimeout(UNMOUNT_WITHIN_MS, signal);
    // A process that is stuck in the kernel survives SIGKILL, so this does not wait for it to exit.
    const gaveUp = new Promise((resolve) => deadline.addEventListener('abort', resolve, { once: true }));
    await Promise.race([exec(['umount', point], { signal: deadline }).catch(() => {}), gaveUp]);
    signal.throwIfAborted();
  }
  const left = await mountsIn(paths);
  if (left.length > 0) throw stillMounted(left);
}

function stillMounted(points: string[]): SlipwayError {
  return new SlipwayError(
    'still-mounted',
    'Something is still mounted in a directory that must be removed, so nothing in it was deleted.',
    {
      evidence: points.join('\n'),
      fix: 'Unmount it (`umount PATH`; `umount -l PATH` if its server is unreachable), then run the same command.',
    },
  );
}
