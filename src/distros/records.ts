import { join } from 'node:path';
import { Receipt } from '../engine/receipt.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { namesIn, readText, removeRecord, writeAtomically } from '../host/files.ts';
import { stateDirectory } from '../host/paths.ts';
import { MADE_CLUSTER } from './distro.ts';
import { installedRole } from './k3s/layout.ts';

export const RECEIPT_DIRECTORY = 'receipts';

/** A cluster's name among Slipway's records and directories. */
export function keyOf({ type, name }: ClusterIdentity): string {
  return type === 'k3s' ? type : `${type}-${name}`;
}

/** This user's record of a cluster. Nothing is written until something is noted in it. */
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

/** Whether all that a record tells of is an attempt to make a container cluster. */
export function isPhantom(receipt: Receipt): boolean {
  const { type, uid } = receipt.cluster;
  if (type === 'k3s' || type === 'existing' || receipt.state === 'damaged') return false;
  const [made] = receipt.made(MADE_CLUSTER);
  return made ? made.details?.finished === false : !uid;
}

/** Whether a command has to name this cluster, since this user knows another too. */
export async function isOneOfSeveral({ where }: Receipt): Promise<boolean> {
  const hasK3s = !where.endsWith('/k3s.json') && !!installedRole();
  return hasK3s || (await listRecords()).some((other) => other.where !== where && !isPhantom(other));
}

/** All of this user's records. The file's name alone tells the cluster, so a damaged one is still found. */
export async function listRecords(): Promise<Receipt[]> {
  const files = await namesIn(join(stateDirectory(), RECEIPT_DIRECTORY));
  const named = files.flatMap((file) => {
    const [, type, name] = /^(k3s|k3d|kind|minikube|existing)(?:-(.+))?\.json$/.exec(file) ?? [];
    return type ? [{ type, name: name ?? type, ...(type === 'existing' && { uid: name }) }] : [];
  });
  return Promise.all(named.map(openRecord));
}
