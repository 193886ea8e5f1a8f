import { dirname, join } from 'node:path';
import type { Step } from '../engine/plan.ts';
import { exec, shellQuote } from './exec.ts';
import { isReadOnly } from './facts/directories.ts';
import { thisMachine } from './facts/machine.ts';
import type { User } from './facts/types.ts';
import { placeProgram } from './files.ts';
import { isRoot } from './paths.ts';

export const SYSTEM_COMMAND = '/usr/local/bin/slipway';
/** Every Slipway binary contains this text, which distinguishes it from another binary named slipway. */
export const OWN_MARK = 'SLIPWAY_RELEASE_URL';

/**
 * As a normal user, install.sh can write only to ~/.local/bin, which is not on sudo's PATH and often not on the user's
 * PATH.
 */
export function installCommandStep(user: User): Step | undefined {
  if (!isRoot() || process.execPath !== join(user.home, '.local/bin/slipway')) return undefined;
  return {
    id: 'slipway.command',
    kind: 'change',
    bookkeeping: true,
    title: `Copy Slipway to ${SYSTEM_COMMAND}`,
    async inspect({ signal }) {
      if ((await exec(['cmp', '-s', process.execPath, SYSTEM_COMMAND], { signal })).code === 0) return 'done';
      if (isReadOnly(thisMachine(), dirname(SYSTEM_COMMAND))) return { skip: 'that directory is read-only' };
      // grep exits with 1 only if the file exists and does not contain the text.
      const { code } = await exec(['grep', '-qs', OWN_MARK, SYSTEM_COMMAND], { signal });
      return code === 1 ? { skip: 'another binary has that name' } : 'needed';
    },
    apply: () => placeProgram(process.execPath, SYSTEM_COMMAND),
  };
}

/** Returns nothing if the command `slipway` already runs this build. */
export async function pathAdvice(): Promise<string | undefined> {
  const found = Bun.which('slipway');
  if (found && (await exec(['cmp', '-s', found, process.execPath])).code === 0) return undefined;
  return `\nTo run it as \`slipway\`, put its directory first in PATH:\n  export PATH=${shellQuote(dirname(process.execPath))}:"$PATH"`;
}
