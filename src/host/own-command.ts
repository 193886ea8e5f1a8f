import { chmod, copyFile, rename } from 'node:fs/promises';
import { join } from 'node:path';
import type { Step } from '../engine/step.ts';
import { exec } from './exec.ts';
import type { User } from './facts/types.ts';
import { isRoot } from './paths.ts';

const SYSTEM_COMMAND = '/usr/local/bin/slipway';

/** An ordinary user's install.sh can write only their own bin folder, which sudo's PATH, and often their own, lacks. */
export function commandStep(user: User): Step[] {
  if (!isRoot() || process.execPath !== join(user.home, '.local/bin/slipway')) return [];
  const step: Step = {
    id: 'slipway.command',
    title: `Put Slipway in ${SYSTEM_COMMAND}`,
    async inspect({ signal }) {
      if ((await exec(['cmp', '-s', process.execPath, SYSTEM_COMMAND], { signal })).code === 0) return 'done';
      // Every Slipway has this name in it, and grep gives 1 only for a file that is there without it.
      const { code } = await exec(['grep', '-qs', 'SLIPWAY_RELEASE_URL', SYSTEM_COMMAND], { signal });
      return code === 1 ? { skip: 'another program has that name' } : 'needed';
    },
    async apply() {
      const beside = `${SYSTEM_COMMAND}.new`;
      await copyFile(process.execPath, beside);
      await chmod(beside, 0o755);
      await rename(beside, SYSTEM_COMMAND);
    },
  };
  return [step];
}
