import { gunzipSync, gzipSync } from 'node:zlib';
import { SlipwayError } from '../engine/errors.ts';
import type { ConfigMap } from './resources.ts';

const PLAIN = 'receipt.json';
const PACKED = 'receipt.json.gz';
/** Up to here it stays as people can read it. */
const PLAIN_BYTES = 64 * 1024;
/** What Kubernetes lets a ConfigMap hold. */
export const RECEIPT_BYTES = 1024 * 1024;

type ReceiptFields = Pick<ConfigMap, 'data' | 'binaryData'>;

export function packedSize(receipt: unknown): number {
  return pack(receipt).length;
}

/** The fields of the ConfigMap that holds this receipt. */
export function toReceiptData(text: string): ReceiptFields {
  if (text.length <= PLAIN_BYTES) return { data: { [PLAIN]: text } };
  const packed = pack(JSON.parse(text));
  if (packed.length > RECEIPT_BYTES) throw receiptFull("The cluster's receipt is full: it may hold 1 MiB, compressed.");
  return { binaryData: { [PACKED]: packed.toString('base64') } };
}

export function fromReceiptData(stored: ReceiptFields | undefined): string | undefined {
  const packed = stored?.binaryData?.[PACKED];
  if (packed === undefined) return stored?.data?.[PLAIN];
  try {
    return gunzipSync(Buffer.from(packed, 'base64')).toString();
  } catch {
    // Damaged, as text that is not JSON is.
    return '';
  }
}

export function receiptFull(message: string): SlipwayError {
  return new SlipwayError('receipt-full', message, {
    fix: 'Put the bulk of the objects in a Helm chart, which takes one line there, or purge an app that is not needed.',
  });
}

function pack(receipt: unknown): Buffer {
  return gzipSync(JSON.stringify(receipt));
}
