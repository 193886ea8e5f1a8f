import {
  chmod,
  copyFile,
  lstat,
  mkdir,
  open,
  readdir,
  readFile,
  readlink,
  realpath,
  rename,
  rm,
  rmdir,
  stat,
  writeFile,
} from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { basename, dirname, join, resolve } from 'node:path';
import { codeOf } from '../engine/errors.ts';
import { makeScratch } from './delete.ts';

export interface WriteOptions {
  /** The default is 0600. */
  mode?: number;
  owner?: { uid: number; gid: number };
}

const ABSENT = ['ENOENT', 'ENOTDIR'];
const FORBIDDEN = ['EACCES', 'EPERM'];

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

/** Lists the names in a directory. The list is empty if the directory does not exist. */
export async function namesIn(directory: string): Promise<string[]> {
  return (await ifPresent(readdir(directory))) ?? [];
}

export async function pathsIn(directory: string): Promise<string[]> {
  return (await namesIn(directory)).map((name) => join(directory, name));
}

/** Returns true also for a dangling link, and false for a path that this user has no permission to access. */
export function exists(path: string): Promise<boolean> {
  return isPresent(path).catch((error) => (FORBIDDEN.includes(codeOf(error) ?? '') ? false : Promise.reject(error)));
}

/** Like `exists`, but a permission error is thrown. Decisions about ownership must use this function. */
export async function isPresent(path: string): Promise<boolean> {
  return !!(await ifPresent(lstat(path)));
}

export async function makeDirectory(path: string, { mode = 0o755 } = {}): Promise<void> {
  await mkdir(path, { recursive: true, mode });
}

/** Replaces a file atomically. A symbolic link is followed. */
export async function writeAtomically(
  path: string,
  content: string | Buffer,
  options: WriteOptions = {},
): Promise<void> {
  const { default: writeFileAtomic } = await import('write-file-atomic');
  await makeDirectory(dirname(path));
  await writeFileAtomic(path, content, { mode: options.mode ?? 0o600, chown: options.owner });
}

/** The text of each file by its path. Undefined means that the file must not exist. */
export type Contents = Record<string, string | undefined>;

export async function filesAre(contents: Contents): Promise<boolean> {
  const same = Object.entries(contents).map(async ([path, text]) => (await readText(path)) === text);
  return (await Promise.all(same)).every(Boolean);
}

export async function putFiles(contents: Contents, options?: WriteOptions): Promise<void> {
  for (const [path, text] of Object.entries(contents)) {
    await (text === undefined ? removeFile(path) : writeAtomically(path, text, options));
  }
}

/**
 * The temporary name for a file outside Slipway's directories. Only Slipway uses this name, so a leftover file can be
 * deleted.
 */
export const draftOf = (path: string): string => `${path}.slipway-new`;

/**
 * Writes a temporary file and renames it, so that the file is never partial and a running process keeps its old binary.
 */
export async function placeFile(path: string, write: (draft: string) => Promise<void>): Promise<void> {
  await removeFile(draftOf(path));
  await write(draftOf(path));
  // Without fsync, a power failure could leave an empty file under the final name.
  await syncPath(draftOf(path));
  await rename(draftOf(path), path);
}

/**
 * Use this in system directories, where the numbered temporary file of a killed `writeAtomically` looks like a user's
 * own copy.
 */
export async function placeText(path: string, text: string, mode: number): Promise<void> {
  await makeDirectory(dirname(path));
  await placeFile(path, (draft) => writeNew(draft, text, mode));
}

/** Creates a file with exactly this mode, whatever the umask. */
export async function writeNew(path: string, text: string, mode: number): Promise<void> {
  await writeFile(path, text, { flag: 'wx', mode });
  await chmod(path, mode);
}

export async function removeWithDraft(path: string): Promise<void> {
  await removeFile(draftOf(path));
  await removeFile(path);
}

/** Calls fsync on a file or a directory. */
export async function syncPath(path: string): Promise<void> {
  const file = await open(path);
  await file.sync().finally(() => file.close());
}

/** Resolves the symbolic links in the part of the path that exists. */
export async function resolveLinks(path: string): Promise<string> {
  const real = await realpath(path).catch(() => undefined);
  return real ?? (dirname(path) === path ? path : join(await resolveLinks(dirname(path)), basename(path)));
}

/** Like `resolveLinks`, but a dangling link is also followed. */
export async function linkTarget(path: string): Promise<string> {
  const real = await resolveLinks(path);
  const next = (await ifPresent(stat(real))) ? undefined : await readlink(real).catch(() => undefined);
  return next ? linkTarget(resolve(dirname(real), next)) : real;
}

/** Whether two paths are the same file, through any link or mount. */
export async function isSameFile(one: string, other: string): Promise<boolean> {
  const identity = async (path: string): Promise<string> => {
    const status = await stat(path, { bigint: true }).catch(() => undefined);
    return status ? `${status.dev}:${status.ino}` : linkTarget(path).catch(() => path);
  };
  return (await identity(one)) === (await identity(other));
}

/**
 * Whether a path is or contains anything except directories. The kubelet and k3s's SELinux package create empty
 * directories.
 */
export async function holdsFiles(path: string): Promise<boolean> {
  const status = await ifPresent(lstat(path));
  if (!status?.isDirectory()) return !!status;
  for (const inner of await pathsIn(path)) if (await holdsFiles(inner)) return true;
  return false;
}

export async function placeProgram(from: string, to: string): Promise<void> {
  await makeDirectory(dirname(to));
  await placeFile(to, async (draft) => {
    await copyFile(from, draft);
    await chmod(draft, 0o755);
  });
}

/** Calls `work` with a private temporary directory, which is deleted afterwards. */
export async function inScratchDirectory<T>(
  work: (directory: string) => Promise<T>,
  prefix = join(tmpdir(), 'slipway-'),
): Promise<T> {
  const scratch = makeScratch(prefix);
  try {
    return await work(scratch.path);
  } finally {
    scratch.remove();
  }
}

export function removeFile(path: string): Promise<void> {
  return rm(path, { force: true });
}

/**
 * Removes one of Slipway's record files, its temporary files from killed runs, and its directory if that is then empty.
 */
export async function removeRecord(path: string): Promise<void> {
  const directory = dirname(path);
  const names = await namesIn(directory);
  for (const name of names) if (name.replace(/\.\d+$/, '') === basename(path)) await removeFile(join(directory, name));
  await removeIfEmpty(directory);
}

/** Removes a directory only if nothing is in it. */
export function removeIfEmpty(path: string): Promise<void> {
  return rmdir(path).catch(() => {});
}
