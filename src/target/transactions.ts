// Work on a cluster's data that was begun and has not ended, and which commands may go on beside it.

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
  /** Those that finish or undo it. Without it, any command that changes the cluster does so first. */
  settledBy?: Intent[];
  /** Nothing can take it back any more. */
  isDeleting?: boolean;
}

const NAMES: Record<Transaction['kind'], string> = {
  keep: 'An uninstall with --keep-data',
  reattach: 'The reattaching of kept data',
  'set-aside': 'The setting aside of kept data',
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

  // A join notes its server only at its end.
  const joined = [receipt, ...sets.filter(({ reattach }) => reattach)].find(
    ({ cluster, settings }) => cluster.role === 'worker' || settings.server,
  );
  const install = command(joined ? `join-${joined.cluster.role}` : 'install');

  const open = sets.flatMap(({ name, reattach, transaction }): Transaction | [] => {
    if (transaction?.kind === 'purge') return { kind: 'purge', command: `slipway data purge ${name}` };
    if (transaction?.kind === 'set-aside') return { kind: 'set-aside', command: `${install} --fresh` };
    if (transaction?.kind !== 'keep')
      return reattach && isThere ? { kind: 'reattach', command: install, settledBy: ['install', 'keep', 'erase'] } : [];
    // k3s's service goes first. Of a container cluster, any node may have gone.
    const isDeleting = isThere ? !isK3s && receipt.isUnfinished(CLUSTER_DELETED) : receipt.state === 'read';
    const settledBy: Intent[] = ['keep'];
    if (!isDeleting) settledBy.push('install');
    // What an earlier uninstall kept goes only by a purge.
    if (!transaction.waiting?.length) settledBy.push('erase');
    return { kind: 'keep', command: command('uninstall', '--keep-data', '--uninstall-k3s'), settledBy, isDeleting };
  });
  if (hasBackup) open.push({ kind: 'backup', command: install });
  if (restore) {
    const { stage, archive, ontoFreshHost } = restore;
    const operands = restoreOperands(restore);
    // Only the backup has the settings with which a fresh host is to start.
    const byInstall: Intent[] = stage === 'placed' && !ontoFreshHost ? ['install'] : [];
    // Without its backup it cannot be finished, and the volumes must not have to be erased for that.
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

/** The same, for a command that is refused unless it can finish or undo each. */
export async function admitTransactions(caller: Caller, receipt: Receipt, isThere: boolean): Promise<Transaction[]> {
  const open = await listTransactions(receipt, isThere);
  const { intent } = caller;
  const obstacle = intent !== 'look' && open.find(({ settledBy }) => settledBy && !settledBy.includes(intent));
  if (!obstacle) return open;
  const code = obstacle.isDeleting ? 'uninstall-unfinished' : 'transaction-open';
  throw new SlipwayError(code, `${describeTransaction(obstacle)} ${NOTHING_CHANGED}`, { fix: howToSettle(obstacle) });
}

export const describeTransaction = ({ kind }: Transaction): string => `${NAMES[kind]} was interrupted.`;

export function howToSettle({ kind, command, settledBy }: Transaction): string {
  if (kind === 'backup') return `Run the backup again, or \`${command}\`, which clears away what it left.`;
  const other = {
    keep: settledBy?.includes('install') && ' An install, or a join, takes it back.',
    restore:
      settledBy?.includes('keep') && ' If that backup is gone, give another copy, or uninstall k3s with --keep-data.',
  }[kind as string];
  return `Run \`${command}\` to finish it.${other || ''}`;
}

/** One that a live run is still working on is no fault. */
export function transactionFinding(transaction: Transaction, isLive: boolean): Finding {
  const id = `transaction.${transaction.kind}`;
  return isLive
    ? warn(id, `${NAMES[transaction.kind]} is in progress.`)
    : fail(id, describeTransaction(transaction), howToSettle(transaction));
}
