// The list of the data that an uninstall kept. It is also the journal of the transactions that change this data.

import * as z from 'zod/mini';
import { SlipwayError } from '../engine/errors.ts';
import { parseVersioned, writtenByNewer } from '../engine/stored.ts';
import { storedSettings } from '../settings/stored.ts';
import { DISTRO_TYPES } from '../settings/table/cluster.ts';

export const KEPT_FORMAT = 2;

const texts = z.record(z.string(), z.string());
const entry = z.string().check(z.regex(/^(?!\.\.?$)[^/]+$/));
/** A path relative to the cluster's volume directory. It must not point outside that directory. */
const folder = z.string().check(z.refine((path) => !path.startsWith('/') && !path.split('/').includes('..')));
const absolute = z.string().check(z.regex(/^\/./));

/** A Kubernetes object without the fields that are specific to one cluster. */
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
  /** Not set for a PV that had no bound PVC. */
  claim: z.optional(object),
  /** The node that stored the volume. */
  node: z.optional(z.string()),
  /**
   * The path of its data, relative to the cluster's volume directory. Not set if the data is elsewhere and was not
   * moved.
   */
  folder: z.optional(folder),
  /** The original path of its data, if deleting the cluster would have deleted that path. */
  movedFrom: z.optional(absolute),
  /** The user's own directory on this host that contained its files. */
  onHost: z.optional(absolute),
});

/** A directory that is moved, with every volume in it, so that it is not deleted with the cluster. */
const move = z.object({ from: absolute, to: folder, node: z.optional(z.string()) });

const fingerprint = z.object({ isEmpty: z.boolean(), digest: z.string() });

const transaction = z.discriminatedUnion('kind', [
  z.object({
    kind: z.literal('keep'),
    /** The UID of the cluster that is being removed, if it is known. */
    uid: z.optional(z.string()),
    /** The objects that an earlier --keep-data saved and that are not reattached yet. Format 1 does not record them. */
    waiting: z.optional(z.array(z.string())),
  }),
  /**
   * `boundIn` is the UID of the cluster in which every PVC has been bound. From then on, the data belongs to that
   * cluster.
   */
  z.object({ kind: z.literal('reattach'), boundIn: z.optional(z.string()) }),
  z.object({ kind: z.literal('set-aside') }),
  z.object({ kind: z.literal('purge') }),
]);

const kept = z.object({
  format: z.literal([1, KEPT_FORMAT]),
  slipway: z.string(),
  keptAt: z.iso.datetime(),
  cluster: z.object({ type: z.enum(DISTRO_TYPES), name: entry, role: z.optional(z.enum(['server', 'worker'])) }),
  /** False after an install with --fresh has moved the data aside. */
  reattach: z.boolean(),
  settings: storedSettings,
  /** The entries of the volume directory that belong to this set. No other uninstall may delete them. */
  entries: z.array(entry),
  volumes: z.array(volume),
  /** Namespaces, unbound PVCs, the agent's identity, and generated passwords. The PipeOps token is never included. */
  objects: z.array(object),
  moves: z.optional(z.array(move)),
  /** The fingerprints of the directories that existed after the cluster was deleted, by relative path. */
  fingerprints: z.optional(z.record(folder, fingerprint)),
  /** Written before the first change, and removed after the last. */
  transaction: z.optional(transaction),
});

export type KeptVolume = z.infer<typeof volume>;
export type Move = z.infer<typeof move>;
export type Fingerprint = z.infer<typeof fingerprint>;
export type Kept = z.infer<typeof kept>;

/**
 * Throws if the list is damaged. Unlike a receipt it cannot be rebuilt, and without it the kept directories could be
 * deleted as unused.
 */
export function parseKept(text: string, where: string): Kept {
  const parsed = parseVersioned(text, kept, KEPT_FORMAT, writtenByNewer('kept-data-unreadable', where));
  if (parsed) return parsed;
  throw new SlipwayError('kept-data-unreadable', `${where}, the list of kept data, is damaged.`, {
    fix: 'Restore the file. Or copy what you need from the volumes directory next to it, and then delete the file.',
  });
}
