// Finds the files that may differ from a copy that started at a given time. File timestamps alone are not enough.

import { closeSync, constants, fchmodSync, fstatSync, lstatSync, openSync, readdirSync, type Stats } from 'node:fs';
import { setImmediate as yieldToEvents } from 'node:timers/promises';
import { codeOf } from '../engine/errors.ts';
import { findMappedFiles } from './freeze.ts';

/** The kernel's clock for file timestamps lags, and a timestamp is set before the data of a write arrives. */
const LAG_MS = 250;
/** For file systems that store only whole seconds. */
const COARSE_MS = 2_000;
const YIELD_EVERY = 2_000;

/** When a copy of files was made. */
export interface CopyTimes {
  /** A file that changed at or after this time may have been read before the change. */
  since: number;
  /** When all files had been read. */
  until: number;
  /** The inodes that pods had memory-mapped for writing when the copy started. */
  mapped: number[];
}

/** Call it just before a copy of files that pods are writing. */
export async function beginLiveCopy(paths: string[]): Promise<Omit<CopyTimes, 'until'>> {
  return { since: Date.now() - LAG_MS, mapped: await findMappedFiles(paths) };
}

/** Returns a function that tests whether a file may differ from that copy. A rename or a chmod also changes ctime. */
export function changeTest({ since, mapped }: Omit<CopyTimes, 'until'>): (status: Stats) => boolean {
  const inodes = new Set(mapped);
  return ({ ctimeMs, ino }) => ctimeMs + (ctimeMs % 1000 === 0 ? COARSE_MS : 0) >= since || inodes.has(ino);
}

/** A file name may not be valid UTF-8, so these paths have one character for each byte. */
export const rawPath = (path: string): string => Buffer.from(path).toString('latin1');
export const bytesOfPath = (raw: string): Buffer => Buffer.from(raw, 'latin1');

function unlessGone<T>(look: () => T): T | undefined {
  try {
    return look();
  } catch (error) {
    if (['ENOENT', 'ENOTDIR'].includes(codeOf(error) ?? '')) return undefined;
    throw error;
  }
}

export const lstatIfPresent = (raw: string): Stats | undefined => unlessGone(() => lstatSync(bytesOfPath(raw)));
export const rawNamesIn = (raw: string): string[] =>
  unlessGone(() => readdirSync(bytesOfPath(raw), { encoding: 'latin1' })) ?? [];

/**
 * The calls above are synchronous, which is several times faster. Await this for each file, so that timers and signal
 * handlers can run.
 */
export function pacer(signal: AbortSignal): () => Promise<void> | undefined {
  let count = 0;
  return () => (++count % YIELD_EVERY === 0 ? yieldToEvents(undefined, { signal }) : undefined);
}

/** Visits the paths and everything below them. It does not follow symlinks. */
export async function walk(
  paths: string[],
  signal: AbortSignal,
  visit: (raw: string, status: Stats) => void,
): Promise<void> {
  const pace = pacer(signal);
  const waiting = paths.map(rawPath);
  for (let raw = waiting.pop(); raw !== undefined; raw = waiting.pop()) {
    await pace();
    const status = lstatIfPresent(raw);
    if (!status) continue;
    visit(raw, status);
    if (status.isDirectory()) for (const name of rawNamesIn(raw)) waiting.push(`${raw}/${name}`);
  }
}

export interface Changes {
  files: number;
  bytes: number;
  largest?: { path: string; bytes: number };
}

/**
 * Counts the files that have changed since a copy, or all files if there is no copy. restic skips a file whose ctime it
 * has already seen, so a file that may have changed again with the same ctime gets a new ctime.
 */
export async function exposeChanges(
  paths: string[],
  copy: CopyTimes | undefined,
  signal: AbortSignal,
): Promise<Changes> {
  const mayDiffer = copy ? changeTest(copy) : () => true;
  const total: Changes = { files: 0, bytes: 0 };
  await walk(paths, signal, (raw, status) => {
    if (!status.isFile() || !mayDiffer(status)) return;
    total.files++;
    total.bytes += status.size;
    if (status.size > (total.largest?.bytes ?? 0))
      total.largest = { path: bytesOfPath(raw).toString(), bytes: status.size };
    if (copy && status.ctimeMs <= copy.until) renewCtime(raw, status);
  });
  return total;
}

/**
 * Updates ctime by setting the file's current mode. A pod can put a symlink in the path at any time, so the inode is
 * compared.
 */
function renewCtime(raw: string, { dev, ino }: Stats): void {
  let file: number | undefined;
  try {
    file = openSync(bytesOfPath(raw), constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
    const now = fstatSync(file);
    if (now.dev === dev && now.ino === ino) fchmodSync(file, now.mode & 0o7777);
  } catch (error) {
    // The file was replaced, which restic detects, or it cannot be modified.
    if (!['ENOENT', 'ENOTDIR', 'ELOOP', 'ENXIO', 'EAGAIN', 'EPERM', 'EROFS'].includes(codeOf(error) ?? '')) throw error;
  } finally {
    if (file !== undefined) closeSync(file);
  }
}
