import { chown, lstat, mkdir, readdir, readFile, rm, rmdir } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { codeOf } from '../engine/errors.ts';

export interface Owner {
  uid: number;
  gid: number;
}

export interface WriteOptions {
  /** Private unless said otherwise. */
  mode?: number;
  /** Also of the folders that have to be made. */
  owner?: Owner;
}

const ABSENT = ['ENOENT', 'ENOTDIR'];

/** The result, or undefined where the file does not exist. */
export async function ifPresent<T>(reading: Promise<T>): Promise<T | undefined> {
  try {
    return await reading;
  } catch (error) {
    if (ABSENT.includes(codeOf(error) ?? '')) return undefined;
    throw error;
  }
}

export function readText(path: string): Promise<string | undefined> {
  return ifPresent(readFile(path, 'utf8'));
}

/** True for a dangling link too, and false for a path that this user may not look into. */
export function exists(path: string): Promise<boolean> {
  return lstat(path).then(
    () => true,
    () => false,
  );
}

export async function makeFolder(path: string, { mode = 0o755, owner }: WriteOptions = {}): Promise<void> {
  const first = await mkdir(path, { recursive: true, mode });
  if (!owner || !first) return;
  for (let made = path; made.length >= first.length; made = dirname(made)) await chown(made, owner.uid, owner.gid);
}

/** Replaces a file in one step, through a symbolic link if it is one. */
export async function writeAtomically(
  path: string,
  content: string | Buffer,
  options: WriteOptions = {},
): Promise<void> {
  const { default: writeFileAtomic } = await import('write-file-atomic');
  await makeFolder(dirname(path), { owner: options.owner });
  await writeFileAtomic(path, content, { mode: options.mode ?? 0o600, chown: options.owner });
}

export function removeFile(path: string): Promise<void> {
  return rm(path, { force: true });
}

/** Removes one of Slipway's own records, the drafts of it that killed runs left, and its folder if that is then empty. */
export async function removeRecord(path: string): Promise<void> {
  const folder = dirname(path);
  const names = (await ifPresent(readdir(folder))) ?? [];
  for (const name of names) if (name.replace(/\.\d+$/, '') === basename(path)) await removeFile(join(folder, name));
  await removeIfEmpty(folder);
}

/** Removes a folder only if nothing is in it. */
export function removeIfEmpty(path: string): Promise<void> {
  return rmdir(path).catch(() => {});
}
