import { constants } from 'node:fs';
import { access, lstat, stat } from 'node:fs/promises';
import { dirname } from 'node:path';
import { codeOf, messageOf, type SlipwayError, usageError } from '../engine/errors.ts';
import { exec } from './exec.ts';
import type { User } from './facts/types.ts';
import { ifPresent } from './files.ts';
import { isRoot } from './paths.ts';
import { invokingUser, usersScript } from './user.ts';
import { UsersFile } from './users-files.ts';

const STICKY = 0o1000;

export function badOutput(message: string, fix = 'Pass another --output.'): SlipwayError {
  return usageError('bad-output', message, fix);
}

/**
 * Throws unless `draft` can be created and renamed to `path`. It checks as the user who would write, and writes
 * nothing.
 */
export async function requireWritable(
  path: string,
  draft: string,
  { owner, mayBecomeRoot }: { owner?: User; mayBecomeRoot: boolean },
): Promise<void> {
  const directory = dirname(path);
  const forbidden = (name: string): SlipwayError =>
    badOutput(`${name} may not write to ${directory}.`, `Pass an --output in a directory that belongs to ${name}.`);
  try {
    await access(`${directory}/`, constants.W_OK | constants.X_OK);
    await ifPresent(lstat(draft));
  } catch (error) {
    switch (codeOf(error)) {
      case 'ENOENT':
      case 'ENOTDIR':
        throw badOutput(`There is no directory ${directory}.`, 'Create it, or pass another --output.');
      case 'EROFS':
        throw badOutput(
          `${directory} is on a read-only file system.`,
          'Pass another --output, or mount it read-write.',
        );
      case 'EACCES':
        if (mayBecomeRoot && !isRoot()) return;
        throw forbidden(isRoot() ? 'root' : invokingUser().name);
      default:
        throw badOutput(`Cannot write to ${directory}: ${messageOf(error)}.`);
    }
  }
  const writer = isRoot() ? owner && UsersFile.at(draft, owner)?.user : invokingUser();
  if (!writer) return;
  if (isRoot()) {
    const [command, args, { env }] = usersScript(writer, '[ -w "$1" ] && [ -x "$1" ]', [directory]);
    if ((await exec([command, ...args], { env, cwd: '/' })).code !== 0) throw forbidden(writer.name);
  }
  const [parent, there] = await Promise.all([stat(directory), ifPresent(lstat(path))]);
  // In a sticky directory, such as /tmp, only its owner can replace a file.
  if (there && parent.mode & STICKY && ![there.uid, parent.uid].includes(writer.uid))
    throw badOutput(`${path} already exists, and ${writer.name} may not replace it.`);
}
