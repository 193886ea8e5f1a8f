import { removeEquivalence } from '../../host/selinux.ts';
import { listed } from '../check.ts';
import type { Undo } from './fix.ts';

export const EQUIVALENCE = 'selinux-equivalence';

export const undoEquivalence: Undo = {
  kind: EQUIVALENCE,
  title: (paths) => `Remove the SELinux file-context rules for ${listed(paths)}`,
  undo: ({ id, details }) => removeEquivalence(id, String(details?.like)),
};
