// Closes the transactions that earlier runs left open on a cluster. Every command that changes the cluster does this.

import { clearRestore, closeBackup } from '../backup/clean-up.ts';
import { closeEntry, findEntry, findOpenRestore } from '../distros/journal.ts';
import { keyOf } from '../distros/records.ts';
import { doneIf, type Plan, type Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import { purgeSet } from '../kept-data/erase.ts';
import { type KeptSet, listKept } from '../kept-data/kept-store.ts';
import { finishSetAside } from '../kept-data/set-aside.ts';
import type { Transaction } from '../target/transactions.ts';

/** The steps that run before and after an action's plan. */
export interface Recovery {
  first: Plan;
  last: Plan;
}

export function recoveryOf(receipt: Receipt, transactions: Transaction[]): Recovery {
  const isOpen = (...kinds: Transaction['kind'][]): boolean => transactions.some(({ kind }) => kinds.includes(kind));
  const unsettled = async (): Promise<KeptSet[]> =>
    (await listKept(keyOf(receipt.cluster))).filter(({ transaction, reattach }) => transaction && !reattach);
  const first: Step = {
    id: 'journal.recover',
    title: 'Finish or clean up the work of an interrupted run',
    timeoutMs: 3_600_000,
    async apply({ signal }) {
      for (const set of await unsettled())
        await (set.transaction?.kind === 'set-aside' ? finishSetAside : purgeSet)(set, signal);
      if (isOpen('backup')) await closeBackup(receipt);
      const restore = isOpen('restore') && (await findOpenRestore(receipt));
      if (restore) await clearRestore(receipt, restore);
    },
  };
  const last: Step = {
    id: 'journal.close',
    kind: 'record',
    title: 'Record that the interrupted upgrade has ended',
    inspect: async () => doneIf(!findEntry(receipt, 'upgrade')),
    apply: () => closeEntry(receipt, 'upgrade'),
  };
  return { first: isOpen('set-aside', 'purge', 'backup', 'restore') && first, last: isOpen('upgrade') && last };
}
