// Which files may differ from a copy that was begun at some time. Their own times do not tell all.

import { closeSync, constants, fchmodSync, fstatSync, lstatSync, openSync, readdirSync, type Stats } from 'node:fs';
import { setImmediate as yieldToEvents } from 'node:timers/promises';
import { codeOf } from '../engine/errors.ts';
import { findMappedFiles } from './freeze.ts';

/** The kernel stamps files by a clock that lags, and before the bytes of a write arrive. */
const LAG_MS = 250;
/** For file systems that store only whole seconds. */
const COARSE_MS = 2_000;
const YIELD_EVERY = 2_000;

/** When a copy of files was made. */
export interface CopyTimes {
  /** A file that changed from then on may have been read too early. */
  since: number;
  /** When it had all been read. */
  until: number;
  /** The inodes that pods had mapped for writing as it began. */
  mapped: number[];
}

/** Call it just before a copy of files that pods are writing. */
export async function beginLiveCopy(paths: string[]): Promise<Omit<CopyTimes, 'until'>> {
  return { since: Date.now() - LAG_MS, mapped: await findMappedFiles(paths) };
}

/** Gives the test of whether a file may differ from that copy. A rename or a chmod changes ctime too. */
export function changeTest({ since, mapped }: Omit<CopyTimes, 'until'>): (status: Stats) => boolean {
  const inodes = new Set(mapped);
  return ({ ctimeMs, ino }) => ctimeMs + (ctimeMs % 1000 === 0 ? COARSE_MS : 0) >= since || inodes.has(ino);
}

/** A file's name need not be UTF-8, so these paths hold one character for each byte. */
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

export const statusOf = (raw: string): Stats | undefined => unlessGone(() => lstatSync(bytesOfPath(raw)));
export const rawNamesIn = (raw: string): string[] =>
  unlessGone(() => readdirSync(bytesOfPath(raw), { encoding: 'latin1' })) ?? [];

/** The calls above block, which is several times faster. Awaiting this for each file lets timers and signals in. */
export function pacer(signal: AbortSignal): () => Promise<void> | undefined {
  let count = 0;
  return () => (++count % YIELD_EVERY === 0 ? yieldToEvents(undefined, { signal }) : undefined);
}

/** Visits the paths and all that is below them. It follows no link. */
export async function walk(
  paths: string[],
  signal: AbortSignal,
  visit: (raw: string, status: Stats) => void,
): Promise<void> {
  const pace = pacer(signal);
  const waiting = paths.map(rawPath);
  for (let raw = waiting.pop(); raw !== undefined; raw = waiting.pop()) {
    await pace();
    const status = statusOf(raw);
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
 * Counts what has changed since a copy, or with none, everything. restic skips a file whose ctime it has seen, so a
 * file that may have changed again under the same ctime gets a new one.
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

/** By setting the mode that it has. A pod can put a link in the path at any time, so the inode is compared. */
function renewCtime(raw: string, { dev, ino }: Stats): void {
  let file: number | undefined;
  try {
    file = openSync(bytesOfPath(raw), constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
    const now = fstatSync(file);
    if (now.dev === dev && now.ino === ino) fchmodSync(file, now.mode & 0o7777);
  } catch (error) {
    // It has been replaced, which restic sees, or it cannot be touched.
    if (!['ENOENT', 'ENOTDIR', 'ELOOP', 'ENXIO', 'EAGAIN', 'EPERM', 'EROFS'].includes(codeOf(error) ?? '')) throw error;
  } finally {
    if (file !== undefined) closeSync(file);
  }
}
