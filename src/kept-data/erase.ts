import { dirname, join } from 'node:path';
import { removeAsRoot } from '../distros/containers/erase.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { removeIfEmpty } from '../host/files.ts';
import { volumeFolder } from '../host/paths.ts';

/** Erases entries of a cluster's volume folder, whoever owns their files, and never through a mount. */
export async function eraseEntries(
  key: string,
  entries: string[],
  facts: HostFacts,
  signal: AbortSignal,
  nodeImage?: string,
): Promise<void> {
  const folder = volumeFolder(key);
  for (const entry of entries) await removeAsRoot(join(folder, entry), facts, signal, nodeImage);
  await removeIfEmpty(folder);
  await removeIfEmpty(dirname(folder));
}
