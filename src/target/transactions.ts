// Lists unfinished operations on a cluster's data, and decides which commands may run while one is open.

import { CLUSTER_DELETED } from '../distros/distro.ts';
import { findEntry, findOpenRestore, hasOpenBackup, restoreOperands } from '../distros/journal.ts';
import { isOneOfSeveral, keyOf } from '../distros/records.ts';
import type { Caller, Intent } from '../engine/caller.ts';
import { NOTHING_CHANGED, SlipwayError } from '../engine/errors.ts';
import { type Finding, fail, warn } from '../engine/findings.ts';
import type { Receipt } from '../engine/receipt.ts';
import { exists } from '../host/files.ts';
import { listKept } from '../kept-data/kept-store.ts';
import { commandFor } from './select.ts';

export interface Transaction {
  kind: 'keep' | 'reattach' | 'set-aside' | 'purge' | 'backup' | 'restore' | 'upgrade';
  /** The command that finishes it. */
  command: string;
  /** The commands that finish or undo it. If this is not set, any command that changes the cluster does that first. */
  settledBy?: Intent[];
  /** Deletion has started, so the transaction can no longer be undone. */
  isDeleting?: boolean;
}

const NAMES: Record<Transaction['kind'], string> = {
  keep: 'An uninstall with --keep-data',
  reattach: 'Reattaching the kept data',
  'set-aside': 'Moving the kept data aside',
  purge: 'A purge of kept data',
  backup: 'A backup',
  restore: 'A restore',
  upgrade: 'An upgrade',
};

/** `isThere` is whether the cluster exists, running or not. */
export async function listTransactions(receipt: Receipt, isThere: boolean): Promise<Transaction[]> {
  const isK3s = receipt.cluster.type === 'k3s';
  const hasOthers = await isOneOfSeveral(receipt);
  const command = (...words: string[]): string => commandFor(receipt.cluster, words, hasOthers);

  const [sets, restore, hasBackup] = await Promise.all([
    listKept(keyOf(receipt.cluster)),
    isK3s ? findOpenRestore(receipt) : undefined,
    isK3s && hasOpenBackup(receipt),
  ]);

  // A join records its server only when it finishes.
  const joined = [receipt, ...sets.filter(({ reattach }) => reattach)].find(
    ({ cluster, settings }) => cluster.role === 'worker' || settings.server,
  );
  const install = command(joined ? `join-${joined.cluster.role}` : 'install');

  const open = sets.flatMap(({ name, reattach, transaction }): Transaction | [] => {
    if (transaction?.kind === 'purge') return { kind: 'purge', command: `slipway data purge ${name}` };
    if (transaction?.kind === 'set-aside') return { kind: 'set-aside', command: `${install} --fresh` };
    if (transaction?.kind !== 'keep')
      return reattach && isThere ? { kind: 'reattach', command: install, settledBy: ['install', 'keep', 'erase'] } : [];
    // For k3s, the service is deleted first. In a container cluster, any node may already be deleted.
    const isDeleting = isThere ? !isK3s && receipt.isUnfinished(CLUSTER_DELETED) : receipt.state === 'read';
    const settledBy: Intent[] = ['keep'];
    if (!isDeleting) settledBy.push('install');
    // Only a purge may delete the data that an earlier uninstall kept.
    if (!transaction.waiting?.length) settledBy.push('erase');
    return { kind: 'keep', command: command('uninstall', '--keep-data', '--uninstall-k3s'), settledBy, isDeleting };
  });
  if (hasBackup) open.push({ kind: 'backup', command: install });
  if (restore) {
    const { stage, archive, ontoFreshHost } = restore;
    const operands = restoreOperands(restore);
    // Only the backup has the settings that a fresh host must start with.
    const byInstall: Intent[] = stage === 'placed' && !ontoFreshHost ? ['install'] : [];
    // A restore cannot be finished without its backup, and the user must not be forced to delete the volumes in that
    // case.
    const byKeep: Intent[] = operands && !(archive && (await exists(archive))) ? ['keep'] : [];
    const settledBy: Intent[] | undefined =
      stage === 'unpacking' ? undefined : ['restore', 'erase', ...byInstall, ...byKeep];
    open.push({
      kind: 'restore',
      command: operands || settledBy ? command('restore', ...(operands ?? ['FILE'])) : install,
      settledBy,
    });
  }
  const upgrade = findEntry(receipt, 'upgrade');
  if (upgrade) {
    const version = upgrade.kubernetesVersion ? ['--kubernetes-version', upgrade.kubernetesVersion] : [];
    const settledBy: Intent[] = ['upgrade', 'install', 'restore', 'uninstall', 'keep', 'erase'];
    open.push({ kind: 'upgrade', command: command('upgrade', ...version), settledBy });
  }
  return open;
}

/** Lists the open transactions, and throws if this command can neither finish nor undo one of them. */
export async function admitTransactions(caller: Caller, receipt: Receipt, isThere: boolean): Promise<Transaction[]> {
  const open = await listTransactions(receipt, isThere);
  const { intent } = caller;
  const obstacle = intent !== 'look' && open.find(({ settledBy }) => settledBy && !settledBy.includes(intent));
  if (!obstacle) return open;
  const code = obstacle.isDeleting ? 'uninstall-unfinished' : 'transaction-open';
  throw new SlipwayError(code, `${describeTransaction(obstacle)} ${NOTHING_CHANGED}`, { fix: howToSettle(obstacle) });
}

const describeTransaction = ({ kind }: Transaction): string => `${NAMES[kind]} was interrupted.`;

function howToSettle({ kind, command, settledBy }: Transaction): string {
  if (kind === 'backup')
    return `Run the backup again, or \`${command}\`, which cleans up after the interrupted backup.`;
  const other = {
    keep: settledBy?.includes('install') && ' To undo it, run an install or a join.',
    restore:
      settledBy?.includes('keep') &&
      ' If that backup no longer exists, pass another copy, or uninstall k3s with --keep-data.',
  }[kind as string];
  return `Run \`${command}\` to finish it.${other || ''}`;
}

/** A transaction that a running process is still working on is not a failure. */
export function transactionFinding(transaction: Transaction, isLive: boolean): Finding {
  const id = `transaction.${transaction.kind}`;
  return isLive
    ? warn(id, `${NAMES[transaction.kind]} is in progress.`)
    : fail(id, describeTransaction(transaction), howToSettle(transaction));
}
