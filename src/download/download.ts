import { createHash } from 'node:crypto';
import { copyFile, open, readFile, stat } from 'node:fs/promises';
import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { ifPresent, removeFile } from '../host/files.ts';
import { cacheDirectory } from '../host/paths.ts';
import { admit, cachePath, checksumIn, fileNameOf, hashOfFile, isIntact, sha256OfFile, withEntry } from './cache.ts';
import { badStatus, isTransient, mismatch, refuseWebPage, shown } from './failures.ts';
import { chunksOf, httpRequest, httpStream, mirrored, type NetworkSettings } from './http.ts';

const PATIENCE = { retries: 4, pauseMs: 500 };
const PROGRESS_EVERY_MS = 100;
const PAGE_START_BYTES = 4096;

export interface Artifact {
  /** The name that is shown to users, such as "k3s v1.36.5+k3s1". */
  name: string;
  /** The upstream URL, never a mirror's URL. */
  url: string;
  /** The publisher's checksum file, in which `entry` defaults to the file's name; or the digest itself. */
  checksum: { url: string; entry?: string } | { sha256: string };
}

/**
 * Downloads and verifies the artifact unless it is cached, and returns its path in the cache. Copy the file; do not
 * move it.
 */
export async function download(artifact: Artifact, settings: NetworkSettings, activity: Activity): Promise<string> {
  const { name, url, checksum } = artifact;
  const path = cachePath(url);
  const isCached = (): Promise<boolean> =>
    isIntact(path, 'sha256' in checksum ? checksum.sha256.toLowerCase() : undefined);
  if (await isCached()) return path;

  const part = `${path}.part`;
  const fetchOnce = async (): Promise<void> => {
    // The previous holder of the lock may have downloaded the file.
    if (await isCached()) return;
    const sha256 = await publishedChecksum(artifact, settings, activity.signal);
    await transfer({ name, url: mirrored(url, settings), sha256, settings }, part, activity);
    await admit(part, path, sha256);
  };
  activity.progress(`Downloading ${name}`);
  try {
    await withEntry(path, fetchOnce, activity.signal);
  } catch (error) {
    if (!['ENOSPC', 'EDQUOT'].includes(codeOf(error) ?? '')) throw error;
    // The partial file is deleted, because a full disk would harm other processes on this host.
    await removeFile(part);
    throw new SlipwayError('disk-full', `There is not enough disk space for ${name} in ${cacheDirectory()}.`, {
      evidence: messageOf(error),
      fix: 'Free some space there, then run the same command.',
    });
  }
  return path;
}

/**
 * Returns the expected digest of the artifact. Unless the artifact includes it, it is fetched from upstream or the
 * mirror.
 */
export async function publishedChecksum(
  { name, url, checksum }: Artifact,
  settings: NetworkSettings,
  signal?: AbortSignal,
): Promise<string> {
  if ('sha256' in checksum) return checksum.sha256.toLowerCase();
  const entry = checksum.entry ?? fileNameOf(url);
  const digest = checksumIn(await getText(name, checksum.url, settings, signal), entry);
  if (digest) return digest;
  throw new SlipwayError('checksum-missing', `${name} cannot be verified: no single checksum is listed for ${entry}.`, {
    evidence: shown(mirrored(checksum.url, settings)),
    fix: 'Check that this version exists for this architecture. If you use --mirror, check its copy of the checksum file.',
  });
}

/**
 * Fetches a text that has no published checksum, such as a chart index. It tries the cache first, and uses the mirror
 * and retries.
 */
export async function fetchText(url: string, settings: NetworkSettings, signal?: AbortSignal): Promise<string> {
  const path = cachePath(url);
  if (await isIntact(path)) return new TextDecoder().decode(await readFile(path));
  return getText(fileNameOf(url), url, settings, signal);
}

/** Copies `file` into the cache under `url`, so that `download` and `fetchText` need no network for it. */
export async function seedCache(url: string, file: string, sha256: string): Promise<string> {
  const path = cachePath(url);
  const expected = sha256.toLowerCase();
  const draft = `${path}.new`;
  await withEntry(path, async () => {
    try {
      await copyFile(file, draft);
      const actual = await sha256OfFile(draft);
      if (actual !== expected) throw mismatch(fileNameOf(url), file, expected, actual);
      await admit(draft, path, actual);
    } finally {
      await removeFile(draft);
    }
  });
  return path;
}

function getText(name: string, url: string, settings: NetworkSettings, signal?: AbortSignal): Promise<string> {
  const source = mirrored(url, settings);
  const attempt = async (): Promise<string> => {
    const { status, text } = await httpRequest(source, { stallMs: settings.patience?.stallMs }, settings, signal);
    if (status !== 200) throw badStatus(name, source, status);
    refuseWebPage(name, source, text);
    return text;
  };
  return retried(attempt, settings, signal);
}

interface RemoteFile {
  name: string;
  url: string;
  sha256: string;
  settings: NetworkSettings;
}

/** Retries `work` after transient errors. A failure does not count against the limit if `advanced` returns true. */
export async function retried<T>(
  work: () => Promise<T>,
  { patience = PATIENCE }: NetworkSettings,
  signal?: AbortSignal,
  advanced: () => Promise<boolean> = async () => false,
): Promise<T> {
  const { default: pRetry } = await import('p-retry');
  return pRetry(work, {
    retries: patience.retries,
    minTimeout: patience.pauseMs,
    signal,
    shouldRetry: ({ error }) => isTransient(error),
    shouldConsumeRetry: async ({ error }) => !(isTransient(error) && (await advanced())),
  });
}

/** Resumes the download into the file `part`, and returns when the file has the expected digest. */
function transfer(source: RemoteFile, part: string, activity: Activity): Promise<void> {
  let furthest = 0;
  const advanced = async (): Promise<boolean> => {
    const before = furthest;
    furthest = Math.max(furthest, await sizeOf(part));
    return furthest > before;
  };
  return retried(() => complete(source, part, activity), source.settings, activity.signal, advanced);
}

async function complete(source: RemoteFile, part: string, activity: Activity): Promise<void> {
  const { digest, resumed } = await receive(source, part, activity);
  if (digest === source.sha256) return;
  const start = resumed ? '' : await Bun.file(part).slice(0, PAGE_START_BYTES).text();
  await removeFile(part);
  // The data from an earlier attempt may be the corrupt part, so the download starts again from zero.
  if (resumed) return complete(source, part, activity);
  refuseWebPage(source.name, source.url, start);
  throw mismatch(source.name, shown(source.url), source.sha256, digest ?? 'nothing');
}

async function receive(
  { name, url, sha256, settings }: RemoteFile,
  part: string,
  { signal, progress }: Activity,
): Promise<{ digest?: string; resumed: boolean }> {
  const kept = await sizeOf(part);
  const keptHash = kept > 0 ? await hashOfFile(part) : undefined;
  if (keptHash?.copy().digest('hex') === sha256) return { digest: sha256, resumed: true };

  const range = kept > 0 ? { range: `bytes=${kept}-` } : undefined;
  const options = { headers: range, stallMs: settings.patience?.stallMs };
  const { statusCode, headers, body } = await httpStream(url, options, settings, signal);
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
    // This also runs after a broken connection, so that the next attempt can resume from the received data.
    await Promise.resolve(writing).finally(() => file.close());
  }
  report();
  return { digest: hash.digest('hex'), resumed };
}

async function sizeOf(path: string): Promise<number> {
  return (await ifPresent(stat(path)))?.size ?? 0;
}
