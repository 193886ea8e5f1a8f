// Checks whether a large file is a copy of another, without reading both on every run.
import { stat } from 'node:fs/promises';
import { sha256OfFile } from '../download/cache.ts';
import { exec } from './exec.ts';
import { exists } from './files.ts';

/** The stamp changes when either file is replaced or written, because no process can set a file's change time. */
export async function stampOfCopy(original: string, copy: string): Promise<string> {
  const files = await Promise.all([original, copy].map((path) => stat(path, { bigint: true })));
  return files.map(({ ino, size, ctimeNs }) => `${ino}:${size}:${ctimeNs}`).join(' ');
}

/** `stamps` were taken when the two files were known to be equal. Unless one still matches, the bytes are compared. */
export async function isCopyOf(
  original: string,
  copy: string,
  stamps: unknown[],
  signal: AbortSignal,
): Promise<boolean> {
  if (!(await exists(copy))) return false;
  const stamp = await stampOfCopy(original, copy).catch(() => undefined);
  if (stamp && stamps.includes(stamp)) return true;
  const { code } = await exec(['cmp', '-s', original, copy], { signal });
  // A minimal host has no cmp.
  return code === 127 ? (await sha256OfFile(copy)) === (await sha256OfFile(original)) : code === 0;
}
