import { chmod, copyFile, rename } from 'node:fs/promises';
import { join } from 'node:path';
import { doneIf, type Step } from '../engine/step.ts';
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
    inspect: async ({ signal }) =>
      doneIf((await exec(['cmp', '-s', process.execPath, SYSTEM_COMMAND], { signal })).code === 0),
    async apply() {
      const beside = `${SYSTEM_COMMAND}.new`;
      await copyFile(process.execPath, beside);
      await chmod(beside, 0o755);
      await rename(beside, SYSTEM_COMMAND);
    },
  };
  return [step];
}
