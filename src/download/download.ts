import { copyFile, readFile } from 'node:fs/promises';
import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { removeFile } from '../host/files.ts';
import { cacheFolder } from '../host/paths.ts';
import { admit, cachePath, fileNameOf, isIntact, withEntry } from './cache.ts';
import { checksumIn, sha256OfFile } from './checksums.ts';
import { badStatus, mismatch, refuseWebPage, shown } from './failures.ts';
import { httpClient, httpRequest, mirrored, type NetworkSettings } from './http.ts';
import { PATIENCE, type Patience, retried, transfer } from './transfer.ts';

export { sha256OfFile } from './checksums.ts';

export interface Artifact {
  /** What users call it: "k3s v1.36.5+k3s1". */
  name: string;
  /** The publisher's address, never a mirror's. */
  url: string;
  /** The publisher's checksum file, in which `entry` defaults to the file's name; or the digest itself. */
  checksum: { url: string; entry?: string } | { sha256: string };
}

/** The artifact's path in the cache, if it is there and intact. It contacts nothing. */
async function cached({ url, checksum }: Artifact): Promise<string | undefined> {
  const path = cachePath(url);
  return (await isIntact(path, 'sha256' in checksum ? checksum.sha256.toLowerCase() : undefined)) ? path : undefined;
}

/** The path of the verified artifact in the cache, fetched if need be. Copy it: the file stays the cache's. */
export async function download(
  artifact: Artifact,
  settings: NetworkSettings,
  activity: Activity,
  patience: Patience = PATIENCE,
): Promise<string> {
  const { name, url } = artifact;
  const path = cachePath(url);
  if (await cached(artifact)) return path;

  const client = httpClient(settings);
  const part = `${path}.part`;
  const fetchOnce = async (): Promise<void> => {
    // Whoever held the entry before us may have fetched it.
    if (await cached(artifact)) return;
    const sha256 = await publishedChecksum(artifact, settings, activity.signal, patience);
    await transfer({ name, url: mirrored(url, settings), sha256, client, patience }, part, activity);
    await admit(part, path, sha256);
  };
  activity.progress(`Downloading ${name}`);
  try {
    await withEntry(path, fetchOnce, activity.signal);
  } catch (error) {
    if (!['ENOSPC', 'EDQUOT'].includes(codeOf(error) ?? '')) throw error;
    // A disk left full would harm whatever else runs here.
    await removeFile(part);
    throw new SlipwayError('disk-full', `There is no room for ${name} in ${cacheFolder()}.`, {
      evidence: messageOf(error),
      fix: 'Free some space there, then run the same command.',
    });
  }
  return path;
}

/** The digest that the artifact must have. It asks the publisher, or the mirror, unless the artifact gives it. */
export async function publishedChecksum(
  { name, url, checksum }: Artifact,
  settings: NetworkSettings,
  signal?: AbortSignal,
  patience: Patience = PATIENCE,
): Promise<string> {
  if ('sha256' in checksum) return checksum.sha256.toLowerCase();
  const entry = checksum.entry ?? fileNameOf(url);
  const digest = checksumIn(await getText(name, checksum.url, settings, signal, patience), entry);
  if (digest) return digest;
  throw new SlipwayError('checksum-missing', `${name} cannot be verified: no single checksum is listed for ${entry}.`, {
    evidence: shown(mirrored(checksum.url, settings)),
    fix: 'Check that this version exists for this CPU. If you use --mirror, check its copy of the checksum file.',
  });
}

/** A text that has no published checksum, such as a chart index: from the cache if it is there, else mirrored and retried. */
export async function fetchText(url: string, settings: NetworkSettings, signal?: AbortSignal): Promise<string> {
  const path = cachePath(url);
  if (await isIntact(path)) return new TextDecoder().decode(await readFile(path));
  return getText(fileNameOf(url), url, settings, signal, PATIENCE);
}

/** Copies `file` into the cache as that artifact or address, so that `download` and `fetchText` contact nothing. */
export async function seedCache(target: Artifact | string, file: string, sha256: string): Promise<string> {
  const { name, url } = typeof target === 'string' ? { name: fileNameOf(target), url: target } : target;
  const path = cachePath(url);
  const expected = sha256.toLowerCase();
  const draft = `${path}.new`;
  await withEntry(path, async () => {
    try {
      await copyFile(file, draft);
      const actual = await sha256OfFile(draft);
      if (actual !== expected) throw mismatch(name, file, expected, actual);
      await admit(draft, path, actual);
    } finally {
      await removeFile(draft);
    }
  });
  return path;
}

function getText(
  name: string,
  url: string,
  settings: NetworkSettings,
  signal: AbortSignal | undefined,
  patience: Patience,
): Promise<string> {
  const source = mirrored(url, settings);
  const attempt = async (): Promise<string> => {
    const { status, text } = await httpRequest(source, { stallMs: patience.stallMs }, settings, signal);
    if (status !== 200) throw badStatus(name, source, status);
    refuseWebPage(name, source, text);
    return text;
  };
  return retried(attempt, patience, signal);
}
