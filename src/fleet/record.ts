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

/** What the fleet file and Kubernetes allow. Anything else could be read as an option by ssh or kubectl. */
export const SSH_USER = /^\w[\w.@-]*$/;
const SSH_HOST = /^(\w[\w.-]*|[\da-f:]+)$/i;
const NODE_NAME = /^[a-z0-9][a-z0-9.-]*$/;

function isValid(name: string, { host, user = 'root', port = 22, identityFile = '/' }: RecordedHost['ssh']): boolean {
  const isPort = Number.isInteger(port) && port >= 1 && port <= 65_535;
  return (
    NODE_NAME.test(name) && SSH_HOST.test(host) && SSH_USER.test(user) && isPort && /^\/\P{Cc}*$/u.test(identityFile)
  );
}

/** A missing or damaged record is an empty one, and an invalid entry is left out: that only means less is pruned. */
export function parseRecord(text: string, warn: (text: string) => void = () => {}): FleetRecord {
  const stored = parseVersioned(text, record, FORMAT, writtenByNewer('receipt-too-new', "The fleet's record"));
  const hosts: FleetRecord = new Map();
  for (const [name, host] of Object.entries(stored?.hosts ?? {})) {
    if (isValid(name, host.ssh)) hosts.set(name, host);
    else warn(`The entry ${JSON.stringify(name)} in kube-system/slipway-fleet is not valid, and is ignored.`);
  }
  return hosts;
}

export function recordText(hosts: FleetRecord): string {
  const byName = [...hosts].sort(([a], [b]) => a.localeCompare(b));
  return JSON.stringify(record.parse({ format: FORMAT, hosts: Object.fromEntries(byName) }));
}
