// The receipt's entries for operations that move a cluster's data. Entries for kept data are in the list of kept data.

import { dirname, join } from 'node:path';
import * as z from 'zod/mini';
import type { Receipt } from '../engine/receipt.ts';
import { exists, ifPresent, syncPath } from '../host/files.ts';
import { cacheDirectory, volumeDirectory } from '../host/paths.ts';
import { CLUSTER_STARTED } from './distro.ts';

const KIND = 'transaction';

const ENTRIES = {
  backup: z.object({
    /** Empty for a backup to a repository. */
    output: z.string(),
    /** The user who writes the backup file. */
    owner: z.optional(z.object({ name: z.string(), uid: z.number(), gid: z.number(), home: z.string() })),
  }),
  restore: z.object({
    /** Before `replacing`, only copies have been created. At `placed`, only the start of k3s remains. */
    stage: z.enum(['unpacking', 'replacing', 'placed']),
    archive: z.optional(z.string()),
    /** This is set instead of `archive`. The address contains no password. */
    repository: z.optional(z.string()),
    snapshot: z.optional(z.string()),
    /** The CA hash of the backup's cluster. A k3s that started during a restore may have generated another CA. */
    caHash: z.optional(z.string()),
    /** The time of the backup. It is set if the host had no cluster that the restore could overwrite. */
    ontoFreshHost: z.optional(z.string()),
    volumeFolders: z.array(z.string()),
  }),
  /** `kubernetesVersion` is the new k3s version, if the upgrade changes it. */
  upgrade: z.object({ kubernetesVersion: z.optional(z.string()) }),
};

type Entries = { [Kind in keyof typeof ENTRIES]: z.infer<(typeof ENTRIES)[Kind]> };
export type BackupEntry = Entries['backup'];
export type RestoreEntry = Entries['restore'];
export type RestoreOrigin = Pick<RestoreEntry, 'archive' | 'repository' | 'snapshot'>;

/** Returns the arguments of `slipway restore` that select the same backup, if the entry identifies it. */
export function restoreOperands({ archive, repository, snapshot }: RestoreOrigin): string[] | undefined {
  if (repository && snapshot) return ['--repository', repository, snapshot];
  return archive ? [archive] : undefined;
}

export function findEntry<Kind extends keyof Entries>(receipt: Receipt, kind: Kind): Entries[Kind] | undefined {
  return ENTRIES[kind].safeParse(receipt.find(KIND, kind)?.details).data as Entries[Kind] | undefined;
}

/** The entry is flushed to disk before this returns, because the data may be on a different disk. */
export async function writeEntry<Kind extends keyof Entries>(
  receipt: Receipt,
  kind: Kind,
  fields: Entries[Kind],
): Promise<void> {
  await receipt.record({ kind: KIND, id: kind, scope: 'cluster', details: JSON.parse(JSON.stringify(fields)) });
  await ifPresent(syncPath(dirname(receipt.where)));
}

export function closeEntry(receipt: Receipt, kind: keyof Entries): Promise<void> {
  return receipt.forget(KIND, kind);
}

export const RESTORE_PLACED = 'restore.data';
const FRESH_HOST_MARK = 'restore.onto-fresh-host.';

export const backupStaging = (): string => join(cacheDirectory(), 'backing-up');
export const restoreStaging = (member = ''): string => join(cacheDirectory(), 'restoring', member);
/** The file in which an earlier Slipway recorded the archive that it was writing. */
export const draftNote = (): string => join(cacheDirectory(), 'backup-draft');

export async function hasOpenBackup(receipt: Receipt): Promise<boolean> {
  return !!findEntry(receipt, 'backup') || (await exists(backupStaging())) || (await exists(draftNote()));
}

/**
 * An earlier Slipway left only unfinished step IDs, which remained after the restore. They indicate an open restore
 * only while the start of k3s is still pending.
 */
export async function findOpenRestore(receipt: Receipt): Promise<RestoreEntry | undefined> {
  const entry = findEntry(receipt, 'restore');
  if (entry) return entry;
  const marks = restoreMarks(receipt);
  const volumeFolders = [volumeDirectory('k3s')];
  if (marks.length > 0 && receipt.isUnfinished(CLUSTER_STARTED)) {
    const ontoFreshHost = marks.find((mark) => mark !== RESTORE_PLACED)?.slice(FRESH_HOST_MARK.length);
    return { stage: 'replacing', ontoFreshHost, volumeFolders };
  }
  return marks.length > 0 || (await exists(restoreStaging())) ? { stage: 'unpacking', volumeFolders } : undefined;
}

const restoreMarks = (receipt: Receipt): string[] =>
  receipt.unfinished.filter((id) => id === RESTORE_PLACED || id.startsWith(FRESH_HOST_MARK));

export async function closeRestore(receipt: Receipt): Promise<void> {
  for (const mark of restoreMarks(receipt)) await receipt.finish(mark);
  await closeEntry(receipt, 'restore');
}
