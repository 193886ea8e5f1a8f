import * as z from 'zod/mini';
import { parseVersioned, writtenByNewer } from './stored.ts';

export const RECEIPT_FORMAT = 1;

/** `app` goes with any uninstall; `cluster` and `host` go only with the cluster. */
const scope = z.enum(['app', 'cluster', 'host']);

const made = z.object({
  /** What sort of thing it is, which decides how it is taken back. */
  kind: z.string(),
  /** Its path or name, unique within its kind. */
  id: z.string(),
  scope,
  /** What taking it back needs, such as the value that was there before. Never a secret. */
  details: z.optional(z.record(z.string(), z.json())),
});

const cluster = z.object({
  type: z.string(),
  name: z.string(),
  /** The UID of kube-system, known once the cluster has answered. */
  uid: z.optional(z.string()),
  role: z.optional(z.enum(['server', 'worker'])),
  kubeconfig: z.optional(z.array(z.string())),
  context: z.optional(z.string()),
});

const receipt = z.object({
  format: z.literal(RECEIPT_FORMAT),
  /** The Slipway version that wrote it last. */
  slipway: z.string(),
  cluster,
  settings: z.record(z.string(), z.json()),
  made: z.array(made),
  /** Steps that were begun and not seen to end. */
  unfinished: z.array(z.string()),
});

export type Made = z.infer<typeof made>;
export type ClusterIdentity = z.infer<typeof cluster>;
export type ReceiptData = z.infer<typeof receipt>;

/** Returns undefined for a damaged receipt, since the live state can stand in for it. */
export function parseReceipt(text: string, where: string): ReceiptData | undefined {
  return parseVersioned(text, receipt, RECEIPT_FORMAT, writtenByNewer('receipt-too-new', where));
}
