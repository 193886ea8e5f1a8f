import { dirname, join } from 'node:path';
import type { Step } from '../engine/plan.ts';
import { exec } from './exec.ts';
import { isReadOnly } from './facts/directories.ts';
import { thisMachine } from './facts/machine.ts';
import type { User } from './facts/types.ts';
import { placeProgram } from './files.ts';
import { isRoot } from './paths.ts';

export const SYSTEM_COMMAND = '/usr/local/bin/slipway';
/** Every Slipway has this text in it, which tells it from another program of that name. */
export const OWN_MARK = 'SLIPWAY_RELEASE_URL';

/** An ordinary user's install.sh can write only their own bin directory, which sudo's PATH, and often their own, lacks. */
export function installCommandStep(user: User): Step | undefined {
  if (!isRoot() || process.execPath !== join(user.home, '.local/bin/slipway')) return undefined;
  return {
    id: 'slipway.command',
    bookkeeping: true,
    title: `Put Slipway in ${SYSTEM_COMMAND}`,
    async inspect({ signal }) {
      if ((await exec(['cmp', '-s', process.execPath, SYSTEM_COMMAND], { signal })).code === 0) return 'done';
      if (isReadOnly(thisMachine(), dirname(SYSTEM_COMMAND))) return { skip: 'that directory is read-only' };
      // grep gives 1 only for a file that is there without it.
      const { code } = await exec(['grep', '-qs', OWN_MARK, SYSTEM_COMMAND], { signal });
      return code === 1 ? { skip: 'another program has that name' } : 'needed';
    },
    apply: () => placeProgram(process.execPath, SYSTEM_COMMAND),
  };
}
