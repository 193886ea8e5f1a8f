import { join } from 'node:path';
import { Receipt } from '../engine/receipt.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { namesIn, readText, removeRecord, writeAtomically } from '../host/files.ts';
import { stateFolder } from '../host/paths.ts';

export const RECEIPT_FOLDER = 'receipts';

/** A cluster's name among Slipway's records and folders. */
export function keyOf({ type, name }: ClusterIdentity): string {
  return type === 'k3s' ? type : `${type}-${name}`;
}

/** This user's record of a cluster. Nothing is written until something is noted in it. */
export function openRecord(cluster: ClusterIdentity): Promise<Receipt> {
  const where = join(stateFolder(), RECEIPT_FOLDER, `${keyOf(cluster)}.json`);
  return Receipt.open(
    {
      where,
      read: () => readText(where),
      write: (text) => writeAtomically(where, text),
      remove: () => removeRecord(where),
    },
    cluster,
  );
}

/** All of this user's records. The file's name alone tells the cluster, so a damaged one is still found. */
export async function listRecords(): Promise<Receipt[]> {
  const files = await namesIn(join(stateFolder(), RECEIPT_FOLDER));
  const named = files.flatMap((file) => {
    const [, type, name] = /^(k3s|k3d|kind|minikube|existing)(?:-(.+))?\.json$/.exec(file) ?? [];
    return type ? [{ type, name: name ?? type, ...(type === 'existing' && { uid: name }) }] : [];
  });
  return Promise.all(named.map(openRecord));
}
