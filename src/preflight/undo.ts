import type { Receipt } from '../engine/receipt.ts';
import type { Step } from '../engine/step.ts';
import { undoBootLine } from './fixes/boot-line.ts';
import { undoBootService } from './fixes/boot-service.ts';
import { undoFirewalldRule, undoUfwRule } from './fixes/firewall.ts';
import type { Undo } from './fixes/fix.ts';
import { undoSysctl } from './fixes/kernel.ts';
import { undoEquivalence } from './fixes/selinux.ts';

const UNDOS: Undo[] = [undoSysctl, undoUfwRule, undoFirewalldRule, undoBootService, undoBootLine, undoEquivalence];

/** Takes back every fix in the receipt. The files that fixes wrote are plain `file` entries, which are left. */
export function undoFixes(receipt: Receipt): Step[] {
  return UNDOS.flatMap(({ kind, title, undo }): Step[] => {
    const entries = receipt.made(kind);
    if (entries.length === 0) return [];
    return [
      {
        id: `undo.${kind}`,
        title: title(entries.map(({ id }) => id)),
        inspect: async () => 'needed',
        async apply(context) {
          for (const entry of entries.toReversed()) {
            await undo(entry, context);
            await receipt.forget(kind, entry.id);
          }
        },
      },
    ];
  });
}
