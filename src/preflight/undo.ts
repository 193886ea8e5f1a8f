import type { Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import { removeEquivalence } from '../host/selinux.ts';
import { undoBootService } from './boot-service.ts';
import { listed, type Undo } from './check.ts';
import { undoFirewalldRule, undoUfwRule } from './checks/firewall.ts';
import { undoBootLine, undoSysctl } from './checks/kernel.ts';

export const EQUIVALENCE = 'selinux-equivalence';

const undoEquivalence: Undo = {
  kind: EQUIVALENCE,
  title: (paths) => `Remove the SELinux file-context rules for ${listed(paths)}`,
  undo: ({ id, details }) => removeEquivalence(id, String(details?.like)),
};

const UNDOS: Undo[] = [undoSysctl, undoUfwRule, undoFirewalldRule, undoBootService, undoBootLine, undoEquivalence];

/** Undoes every fix in the receipt. Files that fixes wrote are ordinary `file` entries, and are not removed here. */
export function undoFixes(receipt: Receipt): Step[] {
  return UNDOS.flatMap(({ kind, title, undo }): Step[] => {
    const entries = receipt.made(kind);
    if (entries.length === 0) return [];
    const apply: Step['apply'] = async (context) => {
      for (const entry of entries.toReversed()) {
        await undo(entry, context);
        await receipt.forget(kind, entry.id);
      }
    };
    return [{ id: `undo.${kind}`, title: title(entries.map(({ id }) => id)), apply }];
  });
}
