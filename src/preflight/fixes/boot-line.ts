import { stat } from 'node:fs/promises';
import { SlipwayError } from '../../engine/errors.ts';
import { words } from '../../host/facts/machine.ts';
import { readText, writeAtomically } from '../../host/files.ts';
import { listed } from '../check.ts';
import type { Fix, Undo } from './fix.ts';

const MEMORY_OPTIONS = ['cgroup_memory=1', 'cgroup_enable=memory'];
/** The firmware reads no other. */
const FIRST_LINE = /^[^\r\n]*/;

export const REBOOT = 'Reboot, then run the same command: it continues from there.';

export function missingBootOptions(text: string): string[] {
  const options = words(FIRST_LINE.exec(text)?.[0]);
  return MEMORY_OPTIONS.filter((option) => !options.includes(option));
}

export function enableMemoryCgroup(path: string, options: string[]): Fix {
  return {
    does: `Add "${options.join(' ')}" to line one of ${path}, then stop for you to reboot`,
    command: `sed -i '1s/$/ ${options.join(' ')}/' ${path} && reboot`,
    needsReboot: true,
    async apply({ receipt }) {
      const old = (await readText(path)) ?? '';
      const added = missingBootOptions(old);
      if (added.length > 0) {
        await receipt.record({ kind: 'boot-line', id: path, scope: 'host', details: { old, added } });
        await editFirstLine(path, old, (line) => `${line} ${added.join(' ')}`);
      }
      throw new SlipwayError('reboot-needed', `${path} now turns the memory cgroup on, from the next boot.`, {
        fix: REBOOT,
      });
    },
  };
}

export const undoBootLine: Undo = {
  kind: 'boot-line',
  title: (paths) => `Take Slipway's options out of ${listed(paths)}`,
  async undo({ id: path, details }) {
    const text = await readText(path);
    const added = details?.added as string[];
    // Not the old text, since the rest of the line may have been changed for good reason.
    const without = (line: string): string =>
      line
        .split(' ')
        .filter((option) => !added.includes(option))
        .join(' ');
    if (text !== undefined) await editFirstLine(path, text, without);
  },
};

async function editFirstLine(path: string, text: string, edit: (line: string) => string): Promise<void> {
  await writeAtomically(path, text.replace(FIRST_LINE, edit), { mode: (await stat(path)).mode });
}
