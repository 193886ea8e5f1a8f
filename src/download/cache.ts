import { createHash, type Hash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { chmod, rename, writeFile } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { explained, pollUntil } from '../engine/async.ts';
import { codeOf } from '../engine/errors.ts';
import type { Lock } from '../engine/lock.ts';
import { log } from '../engine/log.ts';
import { ifPresent, makeDirectory, readText } from '../host/files.ts';
import { cacheDirectory } from '../host/paths.ts';

const LOCK_POLL_MS = 50;

export function fileNameOf(url: string): string {
  return basename(new URL(url).pathname);
}

/** The key is the upstream URL, so an entry is valid with any mirror or with none. The file keeps its name. */
export function cachePath(url: string): string {
  const key = createHash('sha256').update(url).digest('hex').slice(0, 24);
  return join(cacheDirectory(), 'downloads', key, fileNameOf(url) || 'index');
}

/** Whether the cache entry matches `sha256`, or by default the digest that was recorded when it was verified. */
export async function isIntact(path: string, sha256?: string): Promise<boolean> {
  const expected = sha256 ?? (await readText(`${path}.sha256`))?.trim();
  const actual = expected && (await ifPresent(sha256OfFile(path)));
  if (actual && actual !== expected) log(`${path} does not match its checksum, and will be replaced`);
  return !!actual && actual === expected;
}

/** Moves a verified temporary file into the cache at `path`. */
export async function admit(draft: string, path: string, sha256: string): Promise<void> {
  await chmod(draft, 0o644);
  // There is no fsync, which could take as long as the download. A partly written entry fails its next check.
  await writeFile(`${path}.sha256`, `${sha256}\n`);
  await rename(draft, path);
}

/** Locks the cache entry at `path`, so that only one caller in any Slipway process writes it at a time. */
export async function withEntry<T>(
  path: string,
  work: () => Promise<T>,
  signal: AbortSignal = new AbortController().signal,
): Promise<T> {
  await makeDirectory(dirname(path));
  const { takeLock } = await import('../engine/lock.ts');
  const attempt = async (): Promise<Lock | undefined> => {
    try {
      return takeLock(join(dirname(path), '.lock'), 'download');
    } catch (error) {
      if (codeOf(error) === 'already-running') return undefined;
      // SQLite has its own error code for a full disk.
      throw codeOf(error) === 'SQLITE_FULL' ? Object.assign(error as Error, { code: 'ENOSPC' }) : error;
    }
  };
  const lock = await explained(
    pollUntil(attempt, signal, LOCK_POLL_MS),
    signal,
    () => `Another slipway process holds the lock on ${path}`,
  );
  try {
    return await work();
  } finally {
    lock.release();
  }
}

const CHUNK_BYTES = 1 << 20;

/** Hashes a file without finalizing the hash, so that more data can be added. */
export async function hashOfFile(path: string): Promise<Hash> {
  const hash = createHash('sha256');
  for await (const chunk of createReadStream(path, { highWaterMark: CHUNK_BYTES })) hash.update(chunk);
  return hash;
}

export async function sha256OfFile(path: string): Promise<string> {
  return (await hashOfFile(path)).digest('hex');
}

/**
 * Finds the digest of `entry`, in any directory, in `sha256sum` output. A file that contains only a digest is also
 * accepted.
 */
export function checksumIn(listing: string, entry: string): string | undefined {
  const text = listing.trim();
  if (/^[0-9a-f]{64}$/i.test(text)) return text.toLowerCase();
  const lines = [...text.matchAll(/^[ \t]*([0-9a-f]{64})[ \t]+\*?(.+?)[ \t]*$/gim)];
  const exact = lines.filter(([, , name]) => name === entry);
  const named = exact.length > 0 ? exact : lines.filter(([, , name]) => name?.endsWith(`/${entry}`));
  const [digest, another] = new Set(named.map(([, hex]) => hex?.toLowerCase()));
  return another ? undefined : digest;
}
