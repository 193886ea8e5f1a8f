import { join } from 'node:path';
import * as z from 'zod/mini';
import { keyOf } from '../distros/records.ts';
import { SlipwayError } from '../engine/errors.ts';
import { parseVersioned, writtenByNewer } from '../engine/stored.ts';
import { namesIn, readText, removeRecord, writeAtomically } from '../host/files.ts';
import { stateFolder, volumeFolder } from '../host/paths.ts';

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

/** The entries of a cluster's volume folder, less those that belong to kept data. */
export async function unlistedEntries(key: string): Promise<string[]> {
  const owned = (await listKept()).filter(({ cluster }) => keyOf(cluster) === key).flatMap(({ entries }) => entries);
  const entries = await namesIn(volumeFolder(key));
  return entries.filter((entry) => !owned.includes(entry) && entry !== 'lost+found').sort();
}

export const KEPT_FORMAT = 1;

const texts = z.record(z.string(), z.string());

/** A Kubernetes object without the fields that belong to one cluster. */
const object = z.looseObject({
  apiVersion: z.string(),
  kind: z.string(),
  metadata: z.object({
    name: z.string(),
    namespace: z.optional(z.string()),
    labels: z.optional(texts),
    annotations: z.optional(texts),
  }),
});

const volume = z.object({
  volume: object,
  /** Left out for a volume that no claim was bound to. */
  claim: z.optional(object),
  /** The node that held it. */
  node: z.optional(z.string()),
  /** Where its bytes lie, below the cluster's volume folder. Left out when they lie elsewhere, and were not touched. */
  folder: z.optional(z.string()),
  /** Where they lay, if that was within reach of the cluster's removal. */
  movedFrom: z.optional(z.string()),
});

const kept = z.object({
  format: z.literal(KEPT_FORMAT),
  slipway: z.string(),
  keptAt: z.string(),
  cluster: z.object({ type: z.string(), name: z.string(), role: z.optional(z.enum(['server', 'worker'])) }),
  /** False once an install with --fresh has passed it over. */
  reattach: z.boolean(),
  settings: z.record(z.string(), z.json()),
  /** The entries of the volume folder that it owns, which no other uninstall may erase. */
  entries: z.array(z.string().check(z.regex(/^(?!\.\.?$)[^/]+$/))),
  volumes: z.array(volume),
  /** The claims' namespaces, the agent's identity, and generated passwords. Never the PipeOps token. */
  objects: z.array(object),
});

export type KeptVolume = z.infer<typeof volume>;
export type Kept = z.infer<typeof kept>;

/** Unlike a receipt, this cannot be worked out again, and without it kept folders would pass for disposable. */
export function parseKept(text: string, where: string): Kept {
  const parsed = parseVersioned(text, kept, KEPT_FORMAT, writtenByNewer('kept-data-unreadable', where));
  if (parsed) return parsed;
  throw new SlipwayError('kept-data-unreadable', `${where}, the list of kept data, is damaged.`, {
    fix: 'Restore the file; or copy what you need from the volumes folder beside it, and then delete the file.',
  });
}
