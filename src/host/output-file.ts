import { stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { usageError } from '../engine/errors.ts';
import { timeStamp } from '../engine/values.ts';
import type { Settings } from '../settings/table.ts';
import type { User } from './facts/types.ts';
import { ifPresent } from './files.ts';
import { userBehindRoot } from './user.ts';

/** Where an archive goes, and whose it is: under sudo, the user's who asked for it. */
export async function outputFile({ output, force }: Settings, what: string): Promise<{ path: string; owner?: User }> {
  const given = output ?? process.cwd();
  const isFolder = async (path: string): Promise<boolean> => !!(await ifPresent(stat(path)))?.isDirectory();
  const path = (await isFolder(given)) ? join(given, `slipway-${what}-${timeStamp()}.tar.gz`) : given;
  const there = await ifPresent(stat(path));
  if (!(await isFolder(dirname(path))))
    throw usageError('bad-output', `There is no folder ${dirname(path)}.`, 'Make it, or give another --output.');
  if (there && !there.isFile())
    throw usageError('bad-output', `${path} is not a plain file.`, 'Give another --output.');
  if (there && !force)
    throw usageError('bad-output', `${path} exists already.`, 'Give another --output, or --force to replace it.');
  return { path, owner: userBehindRoot() };
}
