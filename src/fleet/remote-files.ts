import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { join, relative } from 'node:path';
import { cachePath } from '../download/cache.ts';
import type { Activity } from '../engine/step.ts';
import { cacheFolder, ROOT_CACHE } from '../host/paths.ts';
import type { SshHost } from '../host/ssh.ts';
import type { Payload } from './payloads.ts';

const PROGRESS_EVERY_MS = 200;

/** Its arguments are the path, the digest, the mode and the program that unpacks. Only a verified file gets its name. */
const RECEIVE = `draft=$1.part.$$; trap 'rm -f "$draft"' EXIT; trap 'exit 1' HUP INT TERM PIPE
(umask 022; mkdir -p "\${1%/*}"); umask 077
$4 >"$draft"
[ "$(sha256sum <"$draft" | cut -c1-64)" = "$2" ] || { echo "$1 arrived damaged" >&2; exit 1; }
chmod "$3" "$draft"; mv -f "$draft" "$1"`;

/** Prints the digests of those of its arguments that exist, for `digestsIn`. */
export const DIGESTS_SCRIPT =
  'for file; do [ ! -f "$file" ] || echo "digest $(sha256sum <"$file" | cut -c1-64) $file"; done';

export function digestsIn(output: string): Map<string, string> {
  return new Map([...output.matchAll(/^digest (\w{64}) (.+)$/gm)].map(([, digest = '', path = '']) => [path, digest]));
}

/** Streams a file to a host, as root. */
export async function send(
  ssh: SshHost,
  payload: Payload,
  to: string,
  mode: string,
  activity: Activity,
): Promise<void> {
  const { path, gzipped } = await payload.open(activity);
  const { size: total } = await stat(path);
  const input = createReadStream(path);
  const show = (): void => activity.progress(`Sending ${payload.name}`, { bytes: input.bytesRead, total });
  const ticker = setInterval(show, PROGRESS_EVERY_MS);
  try {
    const argv = ['sh', '-ec', RECEIVE, 'sh', to, payload.sha256, mode, gzipped ? 'gzip -dc' : 'cat'];
    await ssh.run(argv, { asRoot: true, input, signal: activity.signal });
  } finally {
    clearInterval(ticker);
    input.destroy();
  }
}

/** Puts downloads, by their publishers' addresses, into the host's cache, so that it fetches none of them itself. */
export async function seedCache(ssh: SshHost, downloads: Map<string, Payload>, activity: Activity): Promise<void> {
  if (downloads.size === 0) return;
  const options = { asRoot: true, signal: activity.signal };
  const entries = [...downloads].map(([url, payload]) => ({
    payload,
    path: join(ROOT_CACHE, relative(cacheFolder(), cachePath(url))),
  }));
  const there = digestsIn(
    await ssh.run(['sh', '-c', DIGESTS_SCRIPT, 'sh', ...entries.map(({ path }) => path)], options),
  );
  for (const { path, payload } of entries) {
    if (there.get(path) !== payload.sha256) await send(ssh, payload, path, '644', activity);
  }
  const admit = 'umask 022; while [ $# -gt 0 ]; do echo "$2" >"$1.sha256"; shift 2; done';
  await ssh.run(['sh', '-ec', admit, 'sh', ...entries.flatMap(({ path, payload }) => [path, payload.sha256])], options);
}
