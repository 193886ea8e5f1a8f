import { createHash } from 'node:crypto';
import { open, stat } from 'node:fs/promises';
import type { Activity } from '../engine/step.ts';
import { ifPresent, removeFile } from '../host/files.ts';
import { hashOfFile } from './checksums.ts';
import { badStatus, isTransient, mismatch, refuseWebPage, shown } from './failures.ts';
import { chunksOf, type HttpClient } from './http.ts';

const PROGRESS_EVERY_MS = 100;
const PAGE_START_BYTES = 4096;

export interface Patience {
  /** Failures in a row that brought no new bytes. */
  retries: number;
  /** Before the first retry. It doubles each time. */
  pauseMs: number;
  stallMs?: number;
}

export const PATIENCE: Patience = { retries: 4, pauseMs: 500 };

export interface Source {
  name: string;
  url: string;
  sha256: string;
  client: HttpClient;
  patience: Patience;
}

/** Repeats `work` while it fails in a way that may pass. A failure after which `advanced` holds is not counted. */
export async function retried<T>(
  work: () => Promise<T>,
  { retries, pauseMs }: Patience,
  signal?: AbortSignal,
  advanced: () => Promise<boolean> = async () => false,
): Promise<T> {
  const { default: pRetry } = await import('p-retry');
  return pRetry(work, {
    retries,
    minTimeout: pauseMs,
    signal,
    shouldRetry: ({ error }) => isTransient(error),
    shouldConsumeRetry: async ({ error }) => !(isTransient(error) && (await advanced())),
  });
}

/** Completes the file `part` from wherever it ends, and returns once its digest is the expected one. */
export function transfer(source: Source, part: string, activity: Activity): Promise<void> {
  let furthest = 0;
  const advanced = async (): Promise<boolean> => {
    const before = furthest;
    furthest = Math.max(furthest, await sizeOf(part));
    return furthest > before;
  };
  return retried(() => complete(source, part, activity), source.patience, activity.signal, advanced);
}

async function complete(source: Source, part: string, activity: Activity): Promise<void> {
  const { digest, resumed } = await receive(source, part, activity);
  if (digest === source.sha256) return;
  const start = resumed ? '' : await Bun.file(part).slice(0, PAGE_START_BYTES).text();
  await removeFile(part);
  // The fault may lie in what an earlier attempt left.
  if (resumed) return complete(source, part, activity);
  refuseWebPage(source.name, source.url, start);
  throw mismatch(source.name, shown(source.url), source.sha256, digest ?? 'nothing');
}

async function receive(
  { name, url, sha256, client, patience }: Source,
  part: string,
  { signal, progress }: Activity,
): Promise<{ digest?: string; resumed: boolean }> {
  const kept = await sizeOf(part);
  const keptHash = kept > 0 ? await hashOfFile(part) : undefined;
  if (keptHash?.copy().digest('hex') === sha256) return { digest: sha256, resumed: true };

  const range = kept > 0 ? { range: `bytes=${kept}-` } : undefined;
  const { statusCode, headers, body } = await client.request(
    url,
    { headers: range, stallMs: patience.stallMs },
    signal,
  );
  const resumed = kept > 0 && statusCode === 206;
  if (!resumed && statusCode !== 200) {
    await body.dump();
    if (kept > 0 && statusCode === 416) return { resumed: true };
    throw badStatus(name, url, statusCode);
  }

  const hash = (resumed && keptHash) || createHash('sha256');
  let bytes = resumed ? kept : 0;
  const total = bytes + Number(headers['content-length']) || undefined;
  let reportedAt = 0;
  const report = (): void => {
    reportedAt = performance.now();
    progress(`Downloading ${name}`, { bytes, total });
  };
  const file = await open(part, resumed ? 'a' : 'w');
  let writing: Promise<void> | undefined;
  try {
    for await (const chunk of chunksOf(body, url, signal)) {
      await writing;
      // Another thread writes this chunk while this one hashes it and receives the next.
      writing = file.appendFile(chunk);
      writing.catch(() => {});
      hash.update(chunk);
      bytes += chunk.length;
      if (performance.now() - reportedAt > PROGRESS_EVERY_MS) report();
    }
  } finally {
    // Also after a broken connection, so that what came is kept for the next attempt.
    await Promise.resolve(writing).finally(() => file.close());
  }
  report();
  return { digest: hash.digest('hex'), resumed };
}

async function sizeOf(path: string): Promise<number> {
  return (await ifPresent(stat(path)))?.size ?? 0;
}
