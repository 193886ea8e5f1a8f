import { createHash } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, readFile, rename, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { cacheRoot, labSource } from '../paths.ts';
import { must, Running } from '../process.ts';
import { waitFor } from '../wait.ts';

export const sha256 = (data: string | Uint8Array) => createHash('sha256').update(data).digest('hex');
export const sha256File = async (path: string) => (await must(['openssl', 'dgst', '-sha256', '-r', path])).slice(0, 64);

/** The text of a file under test/lab. */
export const source = (path: string) => readFile(join(labSource, path), 'utf8');

/** Holds a lock through a child process, so that the lock is released when this process dies. */
async function locked(path: string, work: () => Promise<void>) {
  const holder = new Running(['flock', path, 'sh', '-c', 'echo held; cat']);
  try {
    await waitFor(() => holder.stdout || holder.exited, { what: `the lock ${path}`, timeoutMs: 3_600_000 });
    if (holder.exited) throw new Error(`Cannot lock ${path}: ${(await holder.done).stderr}`);
    await work();
  } finally {
    holder.endInput();
  }
}

/** The directory of every layer that this process has asked for. */
export const usedLayers = new Set<string>();

/** A cached directory, built once for each value of `inputs` and never changed afterwards. */
export async function layer(name: string, inputs: unknown, build: (directory: string) => Promise<unknown>) {
  const directory = join(cacheRoot, 'layers', `${name}-${sha256(JSON.stringify(inputs)).slice(0, 12)}`);
  usedLayers.add(directory);
  if (existsSync(directory)) return directory;
  await mkdir(join(cacheRoot, 'layers'), { recursive: true });
  await locked(`${directory}.lock`, async () => {
    if (existsSync(directory)) return;
    const partial = `${directory}.partial`;
    const notice = setTimeout(() => console.error(`lab: building ${name}`), 2000);
    try {
      await rm(partial, { recursive: true, force: true });
      await mkdir(partial, { mode: 0o755 });
      await build(partial);
      await rename(partial, directory);
    } finally {
      clearTimeout(notice);
    }
  });
  return directory;
}

/**
 * A layer that is built by a script under test/lab, which receives the directory and then `args`. No mount remains
 * afterwards.
 */
export async function scriptLayer(name: string, script: string, args: string[] = []) {
  return layer(name, [await source(script), args], (directory) =>
    must(['unshare', '--mount', 'bash', join(labSource, script), directory, ...args]),
  );
}

/** Runs `make` once in a process. */
export function once<T>(make: () => Promise<T>) {
  let made: Promise<T> | undefined;
  return () => {
    made ??= make();
    return made;
  };
}
