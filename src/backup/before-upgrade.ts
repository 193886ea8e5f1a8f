import { stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { keyOf } from '../distros/records.ts';
import type { Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import { timeStamp } from '../engine/values.ts';
import { ifPresent, makeDirectory, removeFile } from '../host/files.ts';
import { clusterDirectory } from '../host/paths.ts';
import { resolveSettings } from '../settings/resolve.ts';
import type { Target } from '../target/target.ts';
import { BACKUP_TIMEOUT_MS, createBackup } from './create.ts';

/** The receipt marks this as unfinished from the backup before an upgrade until an upgrade succeeds. */
export const UPGRADING = 'upgrade';
const PREFIX = 'before-upgrade';
const KEPT = 3;

/**
 * Each run gets its own path, so that rerunning an upgrade cannot overwrite the backup from before the first attempt.
 */
export function automaticBackupPath(receipt: Receipt, k3sVersion: string | undefined): string {
  return join(
    clusterDirectory(keyOf(receipt.cluster)),
    `${[PREFIX, k3sVersion, timeStamp()].filter(Boolean).join('-')}.tar.gz`,
  );
}

/** The backup contains the settings from before this run, because they describe the cluster as it is now. */
export function backupStep(target: Target, path: string): Step {
  const { nodeName, nodeIp, podCidr, serviceCidr } = target.settings;
  const settings = resolveSettings({}, { nodeName, nodeIp, podCidr, serviceCidr, ...target.previous });
  const inForce = { ...target, settings };
  return {
    id: 'upgrade.backup',
    title: 'Back up the cluster before the upgrade',
    timeoutMs: BACKUP_TIMEOUT_MS,
    async apply(context) {
      const { receipt } = context;
      // The backup contains the cluster's secrets, so it is deleted with the cluster.
      if (inForce.local) await receipt.record({ kind: 'file', id: path, scope: 'cluster' });
      await makeDirectory(dirname(path));
      await createBackup(inForce, path, {}, context);
      // Reruns delete no old backups, so that the backup from before the first attempt is kept.
      if (!receipt.isUnfinished(UPGRADING)) await dropOldest(receipt, join(dirname(path), PREFIX));
      await receipt.begin(UPGRADING);
    },
  };
}

async function dropOldest(receipt: Receipt, prefix: string): Promise<void> {
  const paths = receipt.made('file').flatMap(({ id }) => (id.startsWith(prefix) ? id : []));
  const dated = await Promise.all(
    paths.map(async (path) => ({ path, at: (await ifPresent(stat(path)))?.mtimeMs ?? 0 })),
  );
  for (const { path } of dated.sort((a, b) => b.at - a.at).slice(KEPT)) {
    await removeFile(path);
    await receipt.forget('file', path);
  }
}
