import { join } from 'node:path';
import { keyOf } from '../distros/records.ts';
import { namesIn, readText, removeRecord, writeAtomically } from '../host/files.ts';
import { stateFolder, volumeFolder } from '../host/paths.ts';
import { type Kept, parseKept } from './kept-format.ts';

export const KEPT_FOLDER = 'kept';

/** What one uninstall kept. The bytes stay in the cluster's volume folder; this file says whose they are. */
export interface KeptSet extends Kept {
  /** The cluster's key while it waits for the next install, and with a date once it has been set aside. */
  name: string;
}

const fileOf = (name: string): string => join(stateFolder(), KEPT_FOLDER, `${name}.json`);

export async function readKept(name: string): Promise<KeptSet | undefined> {
  const text = await readText(fileOf(name));
  return text === undefined ? undefined : { ...parseKept(text, fileOf(name)), name };
}

export async function listKept(): Promise<KeptSet[]> {
  const files = await namesIn(join(stateFolder(), KEPT_FOLDER));
  const names = files.filter((file) => file.endsWith('.json')).map((file) => file.slice(0, -'.json'.length));
  return (await Promise.all(names.sort().map(readKept))).flatMap((set) => set ?? []);
}

export function writeKept({ name, ...kept }: KeptSet): Promise<void> {
  return writeAtomically(fileOf(name), `${JSON.stringify(kept, null, 2)}\n`);
}

export function forgetKept(name: string): Promise<void> {
  return removeRecord(fileOf(name));
}

export function folderOf({ cluster }: Kept): string {
  return volumeFolder(keyOf(cluster));
}

/** The entries of a cluster's volume folder, less those that belong to any of `sets`. */
export async function entriesBeside(key: string, sets: KeptSet[]): Promise<string[]> {
  const owned = sets.filter(({ cluster }) => keyOf(cluster) === key).flatMap(({ entries }) => entries);
  const entries = await namesIn(volumeFolder(key));
  return entries.filter((entry) => !owned.includes(entry) && entry !== 'lost+found').sort();
}
