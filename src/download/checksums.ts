import { createHash, type Hash } from 'node:crypto';
import { createReadStream } from 'node:fs';

const CHUNK_BYTES = 1 << 20;

/** A file's hash so far, to which more may be added. */
export async function hashOfFile(path: string): Promise<Hash> {
  const hash = createHash('sha256');
  for await (const chunk of createReadStream(path, { highWaterMark: CHUNK_BYTES })) hash.update(chunk);
  return hash;
}

export async function sha256OfFile(path: string): Promise<string> {
  return (await hashOfFile(path)).digest('hex');
}

/** The digest that a `sha256sum` listing gives for `entry`, in whatever folder; or that of a file with one bare digest. */
export function checksumIn(listing: string, entry: string): string | undefined {
  const text = listing.trim();
  if (/^[0-9a-f]{64}$/i.test(text)) return text.toLowerCase();
  const lines = [...text.matchAll(/^[ \t]*([0-9a-f]{64})[ \t]+\*?(.+?)[ \t]*$/gim)];
  const exact = lines.filter(([, , name]) => name === entry);
  const named = exact.length > 0 ? exact : lines.filter(([, , name]) => name?.endsWith(`/${entry}`));
  const [digest, another] = new Set(named.map(([, hex]) => hex?.toLowerCase()));
  return another ? undefined : digest;
}
