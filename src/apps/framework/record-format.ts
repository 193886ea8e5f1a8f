import * as z from 'zod/mini';
import { SlipwayError } from '../../engine/errors.ts';

export const APP_FORMAT = 1;

const entry = z.object({
  /** The id of the part that created the object. */
  part: z.string(),
  apiVersion: z.string(),
  kind: z.string(),
  name: z.string(),
  namespace: z.optional(z.string()),
  /** The object contains data, so only a purge deletes it. */
  keep: z.optional(z.boolean()),
  /** The Helm release that installed the object. */
  release: z.optional(z.string()),
});

/** The `details` of an app's or a prerequisite's entry in the cluster's receipt. */
export const APP_DETAILS = z.object({
  format: z.literal(APP_FORMAT),
  /** `removed`: uninstalled, with its data kept. */
  state: z.enum(['installing', 'installed', 'removed']),
  inputs: z.record(z.string(), z.json()),
  prerequisites: z.array(z.string()),
  /** The ids of its parts, in the order of the install. */
  parts: z.array(z.string()),
  inventory: z.array(entry),
});

/**
 * The content of the app's Secret. Marks are stored here because a weak password could be guessed from their digests.
 */
export const APP_SECRETS = z.object({
  format: z.literal(APP_FORMAT),
  inputs: z.record(z.string(), z.json()),
  marks: z.record(z.string(), z.string()),
});

export type InventoryEntry = z.infer<typeof entry>;
export type AppDetails = z.infer<typeof APP_DETAILS>;
export type AppSecrets = z.infer<typeof APP_SECRETS>;

export function parseStored<T>(schema: z.ZodMiniType<T>, stored: unknown, where: string): T {
  try {
    return schema.parse(typeof stored === 'string' ? JSON.parse(stored) : stored);
  } catch {
    throw new SlipwayError('app-record-unreadable', `${where} is corrupt, or was written by a newer Slipway.`, {
      fix: 'Use the newest Slipway. If that does not help, delete the record and install the app again with its inputs.',
    });
  }
}
