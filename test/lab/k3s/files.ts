import { existsSync, mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';

/** Writes atomically, since other processes wait for these files. Returns the path. */
export function save(path, content, mode = 0o600) {
  mkdirSync(dirname(path), { recursive: true });
  const draft = join(dirname(path), `.${basename(path)}.draft`);
  writeFileSync(draft, content, { mode });
  renameSync(draft, path);
  return path;
}

export const readIfThere = (path) => (existsSync(path) ? readFileSync(path, 'utf8') : undefined);

export function readOrCreate(path, create) {
  if (!existsSync(path)) save(path, `${create()}\n`);
  return readFileSync(path, 'utf8').trim();
}
