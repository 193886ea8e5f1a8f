import { rename } from 'node:fs/promises';
import { dirname } from 'node:path';
import { codeOf } from '../engine/errors.ts';
import { run } from './exec.ts';
import { exists, makeFolder } from './files.ts';
import { removeTree } from './mounted.ts';

/**
 * Gives `to` the contents of `from`, whole or not at all, and does nothing if it is there already.
 * Across file systems it copies and leaves `from`, so that a full disk loses nothing.
 */
export async function moveFolder(from: string, to: string, signal: AbortSignal): Promise<void> {
  if ((await exists(to)) || !(await exists(from))) return;
  await makeFolder(dirname(to), { mode: 0o700 });
  try {
    return await rename(from, to);
  } catch (error) {
    if (!['EXDEV', 'EBUSY'].includes(codeOf(error) ?? '')) throw error;
  }
  const partial = `${to}.partial`;
  await removeTree(partial);
  try {
    // cp keeps owners, hard links and extended attributes, which databases rely on.
    await run(['cp', '-a', '--', from, partial], { signal });
  } catch (error) {
    await removeTree(partial);
    throw error;
  }
  await rename(partial, to);
}
