import * as z from 'zod/mini';
import { SlipwayError } from '../engine/errors.ts';
import { parseVersioned, writtenByNewer } from '../engine/stored.ts';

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
