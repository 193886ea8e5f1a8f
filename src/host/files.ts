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
  /** Private unless said otherwise. */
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

/** The names in a directory, of which one that does not exist has none. */
export async function namesIn(directory: string): Promise<string[]> {
  return (await ifPresent(readdir(directory))) ?? [];
}

export async function pathsIn(directory: string): Promise<string[]> {
  return (await namesIn(directory)).map((name) => join(directory, name));
}

/** True for a dangling link too, and false for a path that this user may not look into. */
export function exists(path: string): Promise<boolean> {
  return isPresent(path).catch((error) => (FORBIDDEN.includes(codeOf(error) ?? '') ? false : Promise.reject(error)));
}

/** As `exists`, but a path that this user may not look into is an error too. Ownership may rest only on this. */
export async function isPresent(path: string): Promise<boolean> {
  return !!(await ifPresent(lstat(path)));
}

export async function makeDirectory(path: string, { mode = 0o755 } = {}): Promise<void> {
  await mkdir(path, { recursive: true, mode });
}

/** Replaces a file in one step, through a symbolic link if it is one. */
export async function writeAtomically(
  path: string,
  content: string | Buffer,
  options: WriteOptions = {},
): Promise<void> {
  const { default: writeFileAtomic } = await import('write-file-atomic');
  await makeDirectory(dirname(path));
  await writeFileAtomic(path, content, { mode: options.mode ?? 0o600, chown: options.owner });
}

/** The text of each file by its path; undefined for one that must not be there. */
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

/** Where a killed run leaves its copy of a file outside Slipway's own directories. The name can only be Slipway's. */
export const draftOf = (path: string): string => `${path}.slipway-new`;

/** By a rename, so that there is never half a file, and a program that runs keeps its old one. */
export async function placeFile(path: string, write: (draft: string) => Promise<void>): Promise<void> {
  await removeFile(draftOf(path));
  await write(draftOf(path));
  // A power cut could otherwise leave the name with an empty file.
  await syncPath(draftOf(path));
  await rename(draftOf(path), path);
}

/** For the system's directories, where the numbered draft of a killed `writeAtomically` could be a user's own copy. */
export async function placeText(path: string, text: string, mode: number): Promise<void> {
  await makeDirectory(dirname(path));
  await placeFile(path, (draft) => writeNew(draft, text, mode));
}

/** With exactly that mode, whatever the umask. */
export async function writeNew(path: string, text: string, mode: number): Promise<void> {
  await writeFile(path, text, { flag: 'wx', mode });
  await chmod(path, mode);
}

export async function removeWithDraft(path: string): Promise<void> {
  await removeFile(draftOf(path));
  await removeFile(path);
}

/** Writes a file, or the names in a directory, to the disk. */
export async function syncPath(path: string): Promise<void> {
  const file = await open(path);
  await file.sync().finally(() => file.close());
}

/** The path with its links followed, as far as it exists. */
export async function resolveLinks(path: string): Promise<string> {
  const real = await realpath(path).catch(() => undefined);
  return real ?? (dirname(path) === path ? path : join(await resolveLinks(dirname(path)), basename(path)));
}

/** As `resolveLinks`, but a link that leads to no file yet is followed too. */
export async function linkTarget(path: string): Promise<string> {
  const real = await resolveLinks(path);
  const next = (await ifPresent(stat(real))) ? undefined : await readlink(real).catch(() => undefined);
  return next ? linkTarget(resolve(dirname(real), next)) : real;
}

/** Whether two paths are one file, by whatever link or mount. */
export async function isSameFile(one: string, other: string): Promise<boolean> {
  const identity = async (path: string): Promise<string> => {
    const status = await stat(path, { bigint: true }).catch(() => undefined);
    return status ? `${status.dev}:${status.ino}` : linkTarget(path).catch(() => path);
  };
  return (await identity(one)) === (await identity(other));
}

/** Whether a path is, or holds, anything but directories, such as the kubelet and k3s's SELinux package make. */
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

/** Calls `work` with a private directory, which goes when it ends. */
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

/** Removes one of Slipway's own records, the drafts of it that killed runs left, and its directory if that is then empty. */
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
