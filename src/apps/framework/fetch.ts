import { createWriteStream } from 'node:fs';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { cachePath, fileNameOf, isIntact, sha256OfFile } from '../../download/cache.ts';
import { download, PATIENCE, retried, seedCache } from '../../download/download.ts';
import { badStatus, shown } from '../../download/failures.ts';
import { chunksOf, httpClient, mirrored, type NetworkSettings } from '../../download/http.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import { inScratchFolder } from '../../host/files.ts';
import { LIMITS } from '../../settings/input.ts';

/** A manifest or an archive, for which publishers give no checksum file. */
export interface PublishedFile {
  url: string;
  sha256?: string;
  /** The address names a release or a commit, so the cache's copy stays good. */
  pinned?: boolean;
}

// What moves, such as a branch, is fetched once a run, so that every step sees the same.
const fetched = new Map<string, string>();

export const isCached = ({ url, sha256 }: PublishedFile): Promise<boolean> => isIntact(cachePath(url), sha256);

/** Its path in the download cache. */
export async function fetchRemote(
  remote: PublishedFile,
  settings: NetworkSettings,
  activity: Activity,
): Promise<string> {
  const { url, sha256, pinned } = remote;
  const name = fileNameOf(url);
  if (sha256) return download({ name, url, checksum: { sha256 } }, settings, activity);
  const known = (await isCached(remote)) ? cachePath(url) : fetched.get(url);
  if (known) return known;

  activity.progress(`Downloading ${shown(url)}`);
  const entry = await inScratchFolder(async (folder) => {
    const draft = join(folder, 'download');
    await retried(() => save(mirrored(url, settings), draft, settings, activity.signal), PATIENCE, activity.signal);
    const digest = await sha256OfFile(draft);
    const address = pinned ? url : `${url}#${digest}`;
    return (await isIntact(cachePath(address), digest)) ? cachePath(address) : seedCache(address, draft, digest);
  });
  fetched.set(url, entry);
  return entry;
}

async function save(url: string, file: string, settings: NetworkSettings, signal: AbortSignal): Promise<void> {
  const { statusCode, headers, body } = await httpClient(settings).request(url, {}, signal);
  const refusal = (code: string, problem: string): SlipwayError =>
    new SlipwayError(code, `${shown(url)} ${problem}.`, { fix: 'Check that this is the address that you meant.' });
  if (statusCode !== 200 || String(headers['content-type']).startsWith('text/html')) {
    await body.dump();
    throw statusCode === 200
      ? refusal('manifest-invalid', 'is a web page, not a file')
      : badStatus(fileNameOf(url), url, statusCode);
  }
  async function* limited(): AsyncIterable<Buffer> {
    let bytes = 0;
    for await (const chunk of chunksOf(body, url, signal)) {
      bytes += chunk.length;
      if (bytes > LIMITS.manifestBytes) {
        throw refusal('download-too-large', `is over the limit of ${LIMITS.manifestBytes / 1e6} MB`);
      }
      yield chunk;
    }
  }
  await pipeline(limited(), createWriteStream(file));
}
