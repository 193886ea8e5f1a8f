import { join } from 'node:path';
import { Receipt } from '../engine/receipt.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { namesIn, readText, removeRecord, writeAtomically } from '../host/files.ts';
import { stateDirectory } from '../host/paths.ts';
import { MADE_CLUSTER } from './distro.ts';
import { installedRole } from './k3s/layout.ts';

export const RECEIPT_DIRECTORY = 'receipts';

/** Returns the name of a cluster's receipt and directories. */
export function keyOf({ type, name }: ClusterIdentity): string {
  return type === 'k3s' ? type : `${type}-${name}`;
}

/** Opens this user's receipt for a cluster. No file is written until something is recorded. */
export function openRecord(cluster: ClusterIdentity): Promise<Receipt> {
  const where = join(stateDirectory(), RECEIPT_DIRECTORY, `${keyOf(cluster)}.json`);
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

/** Whether a receipt records only an unfinished attempt to create a container cluster. */
export function isFailedCreation(receipt: Receipt): boolean {
  const { type, uid } = receipt.cluster;
  if (type === 'k3s' || type === 'existing' || receipt.state === 'damaged') return false;
  const [made] = receipt.made(MADE_CLUSTER);
  return made ? made.details?.finished === false : !uid;
}

/** Whether a command must select this cluster explicitly, because this user also has another. */
export async function isOneOfSeveral({ where }: Receipt): Promise<boolean> {
  const hasK3s = !where.endsWith('/k3s.json') && !!installedRole();
  return hasK3s || (await listRecords()).some((other) => other.where !== where && !isFailedCreation(other));
}

/** Lists all of this user's receipts. The file name identifies the cluster, so a corrupt receipt is still found. */
export async function listRecords(): Promise<Receipt[]> {
  const files = await namesIn(join(stateDirectory(), RECEIPT_DIRECTORY));
  const named = files.flatMap((file) => {
    const [, type, name] = /^(k3s|k3d|kind|minikube|existing)(?:-(.+))?\.json$/.exec(file) ?? [];
    return type ? [{ type, name: name ?? type, ...(type === 'existing' && { uid: name }) }] : [];
  });
  return Promise.all(named.map(openRecord));
}
