import * as z from 'zod/mini';
import { parseVersioned, writtenByNewer } from '../engine/stored.ts';

const FORMAT = 1;

const recordedHost = z.object({
  role: z.enum(['server', 'worker']),
  ssh: z.object({
    host: z.string(),
    user: z.optional(z.string()),
    port: z.optional(z.number()),
    identityFile: z.optional(z.string()),
  }),
  /** The keys of the labels, and the `key:Effect` of the taints, that the fleet file gave it. */
  labels: z.array(z.string()),
  taints: z.array(z.string()),
});
const record = z.object({ format: z.literal(FORMAT), hosts: z.record(z.string(), recordedHost) });

export type RecordedHost = z.infer<typeof recordedHost>;
/** The nodes that a fleet file has had, by name. It is how a host is found again after it is dropped from the file. */
export type FleetRecord = Map<string, RecordedHost>;

/** A missing or damaged record is an empty one, which only means that nothing is pruned. */
export function parseRecord(text: string): FleetRecord {
  const stored = parseVersioned(text, record, FORMAT, writtenByNewer('receipt-too-new', "The fleet's record"));
  return new Map(Object.entries(stored?.hosts ?? {}));
}

export function recordText(hosts: FleetRecord): string {
  const byName = [...hosts].sort(([a], [b]) => a.localeCompare(b));
  return JSON.stringify(record.parse({ format: FORMAT, hosts: Object.fromEntries(byName) }));
}
