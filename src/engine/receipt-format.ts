import * as z from 'zod/mini';
import { storedSetting, storedSettings } from '../settings/stored.ts';
import { DISTRO_TYPES } from '../settings/table/cluster.ts';
import { parseVersioned, storedPath, writtenByNewer } from './stored.ts';

export const RECEIPT_FORMAT = 1;

/** Any uninstall removes `app`; `cluster` and `host` are removed only with the cluster. */
const scope = z.enum(['app', 'cluster', 'host']);

/** A string that is valid as an argument of a command. */
const word = z.string().check(z.refine((text) => !text.includes('\0')));
const texts = z.record(z.string(), z.string());
const entry = (id: z.ZodMiniType, details: z.ZodMiniType = z.optional(z.unknown())) => z.object({ id, details });

/** The fields that other code reads without validation. Code that reads other kinds or details must validate them. */
const ENTRIES: Record<string, z.ZodMiniType> = {
  file: entry(storedPath),
  cluster: entry(word, z.optional(z.object({ dataDir: z.optional(storedSetting('dataDir')) }))),
  'kubeconfig-entry': entry(storedPath, z.object({ context: word, madeFile: z.optional(z.boolean()) })),
  kubectl: entry(storedPath, z.object({ sha256: z.string(), madeFolders: z.array(storedPath) })),
  agent: entry(
    word,
    z.optional(z.partial(z.object({ revision: word, agentId: word, clusterId: word, formerClusterIds: word }))),
  ),
  'agent-identity': z.union([
    entry(z.literal('host'), z.object({ agentId: word })),
    entry(z.string().check(z.refine((id) => id !== 'host')), z.object({ namespace: word, data: texts })),
  ]),
  sysctl: entry(
    z.string().check(z.regex(/^\w+([./][\w-]+)+$/)),
    z.object({ old: z.nullable(z.number()), value: z.number() }),
  ),
  'ufw-rule': entry(word, z.object({ rule: z.array(word) })),
  'firewalld-rule': entry(word, z.object({ rule: z.object({ zone: z.optional(word), type: word, value: word }) })),
  'boot-service': entry(z.enum(['slipway-kmsg', 'slipway-default-route', 'slipway-external-ip'])),
  timer: entry(z.string().check(z.regex(/^slipway-[\w-]+$/))),
  'boot-line': entry(storedPath, z.object({ added: z.array(z.string()) })),
  'certificate-renewal': entry(word, z.object({ at: z.number(), until: z.number() })),
  'selinux-equivalence': entry(storedPath, z.object({ like: storedPath })),
};

const made = z
  .object({
    /** The type of thing, which decides how it is removed or undone. */
    kind: z.string(),
    /** Its path or name, unique within its kind. */
    id: z.string(),
    scope,
    /** What is needed to undo it, such as the previous value. It is never a secret. */
    details: z.optional(z.record(z.string(), z.json())),
  })
  .check(z.refine((each) => !Object.hasOwn(ENTRIES, each.kind) || !!ENTRIES[each.kind]?.safeParse(each).success));

const cluster = z.object({
  type: z.string(),
  name: z.string(),
  /** The UID of kube-system, known once the API has responded. */
  uid: z.optional(z.string()),
  role: z.optional(z.enum(['server', 'worker'])),
  kubeconfig: z.optional(z.array(storedPath)),
  context: z.optional(word),
});

const receipt = z.object({
  format: z.literal(RECEIPT_FORMAT),
  /** The Slipway version that wrote it last. */
  slipway: z.string(),
  cluster,
  settings: storedSettings,
  made: z.array(made),
  /** Steps that started and are not known to have finished. */
  unfinished: z.array(z.string()),
});

export type Made = z.infer<typeof made>;
export type ClusterIdentity = z.infer<typeof cluster>;
export type ReceiptData = z.infer<typeof receipt>;

/** Returns undefined for a corrupt receipt, since the live state can replace it. */
export function parseReceipt(text: string, where: string): ReceiptData | undefined {
  return parseVersioned(text, receipt, RECEIPT_FORMAT, writtenByNewer('receipt-too-new', where));
}

/** Whether a receipt can belong to the cluster that it was opened for. Its type and name decide what is acted on. */
export function isReceiptOf({ cluster: { type, name } }: ReceiptData, opened: ClusterIdentity): boolean {
  if (type === opened.type && name === opened.name) return true;
  // The receipt inside a cluster is named after the type, which other machines know only as `existing`.
  return !!opened.uid && name === type && [...DISTRO_TYPES, 'existing'].includes(type);
}
