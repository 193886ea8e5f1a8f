// The list of what an uninstall kept. It is also the journal of the transactions that change it.

import * as z from 'zod/mini';
import { SlipwayError } from '../engine/errors.ts';
import { parseVersioned, writtenByNewer } from '../engine/stored.ts';
import { storedSettings } from '../settings/stored.ts';
import { DISTRO_TYPES } from '../settings/table/cluster.ts';

export const KEPT_FORMAT = 2;

const texts = z.record(z.string(), z.string());
const entry = z.string().check(z.regex(/^(?!\.\.?$)[^/]+$/));
/** Below the cluster's volume directory, which it must not lead out of. */
const folder = z.string().check(z.refine((path) => !path.startsWith('/') && !path.split('/').includes('..')));
const absolute = z.string().check(z.regex(/^\/./));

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

const directory = z.optional(z.looseObject({ path: z.string() }));

const volume = z.object({
  volume: z.extend(object, { spec: z.optional(z.looseObject({ hostPath: directory, local: directory })) }),
  /** Left out for a volume that no claim was bound to. */
  claim: z.optional(object),
  /** The node that held it. */
  node: z.optional(z.string()),
  /** Where its bytes lie, below the cluster's volume directory. Left out when they lie elsewhere, and were not touched. */
  folder: z.optional(folder),
  /** Where they lay, if that was within reach of the cluster's removal. */
  movedFrom: z.optional(absolute),
  /** The user's own directory on this host, in which it had files. */
  onHost: z.optional(absolute),
});

/** One directory that leaves the cluster's reach, with every volume that is in it. */
const move = z.object({ from: absolute, to: folder, node: z.optional(z.string()) });

const fingerprint = z.object({ isEmpty: z.boolean(), digest: z.string() });

const transaction = z.discriminatedUnion('kind', [
  z.object({
    kind: z.literal('keep'),
    /** The UID of the cluster that is being removed, if it is known. */
    uid: z.optional(z.string()),
    /** The objects that an earlier keep left, and that were not reattached yet. Format 1 does not tell. */
    waiting: z.optional(z.array(z.string())),
  }),
  /** `boundIn` is the UID of the cluster in which every claim has been bound. The data is that cluster's from then on. */
  z.object({ kind: z.literal('reattach'), boundIn: z.optional(z.string()) }),
  z.object({ kind: z.literal('set-aside') }),
  z.object({ kind: z.literal('purge') }),
]);

const kept = z.object({
  format: z.literal([1, KEPT_FORMAT]),
  slipway: z.string(),
  keptAt: z.iso.datetime(),
  cluster: z.object({ type: z.enum(DISTRO_TYPES), name: entry, role: z.optional(z.enum(['server', 'worker'])) }),
  /** False once an install with --fresh has passed it over. */
  reattach: z.boolean(),
  settings: storedSettings,
  /** The entries of the volume directory that it owns, which no other uninstall may erase. */
  entries: z.array(entry),
  volumes: z.array(volume),
  /** Namespaces, claims that have no volume, the agent's identity, and generated passwords. Never the PipeOps token. */
  objects: z.array(object),
  moves: z.optional(z.array(move)),
  /** By folder, for those that were there once the cluster had gone. */
  fingerprints: z.optional(z.record(folder, fingerprint)),
  /** Written before the first change, and dropped after the last. */
  transaction: z.optional(transaction),
});

export type KeptVolume = z.infer<typeof volume>;
export type Move = z.infer<typeof move>;
export type Fingerprint = z.infer<typeof fingerprint>;
export type Kept = z.infer<typeof kept>;

/** Unlike a receipt, this cannot be worked out again, and without it kept directories would pass for disposable. */
export function parseKept(text: string, where: string): Kept {
  const parsed = parseVersioned(text, kept, KEPT_FORMAT, writtenByNewer('kept-data-unreadable', where));
  if (parsed) return parsed;
  throw new SlipwayError('kept-data-unreadable', `${where}, the list of kept data, is damaged.`, {
    fix: 'Restore the file; or copy what you need from the volumes directory beside it, and then delete the file.',
  });
}
