import { lstat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { runtime, runtimeOf } from '../distros/containers/runtime.ts';
import { keyOf } from '../distros/records.ts';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import { emptyingContainer, removeTree } from '../host/delete.ts';
import { exec, lastLines, shellQuote } from '../host/exec.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { removeIfEmpty } from '../host/files.ts';
import { volumeDirectory } from '../host/paths.ts';
import { resolveSettings } from '../settings/resolve.ts';
import { forgetKept, type KeptSet, ownedEntries, writeKept } from './kept-store.ts';

/**
 * The transaction of `data purge`. After its first write, no install can mistake partly deleted data for complete data.
 */
export async function purgeSet(set: KeptSet, signal: AbortSignal): Promise<void> {
  await writeKept({ ...set, reattach: false, transaction: { kind: 'purge' } });
  const facts = await (await import('../host/facts/gather.ts')).gatherFacts(resolveSettings());
  await eraseEntries(
    keyOf(set.cluster),
    ownedEntries(set),
    facts,
    signal,
    set.settings.nodeImage as string | undefined,
  );
  await forgetKept(set.name);
}

/**
 * Deletes entries of a cluster's volume directory, whoever owns their files. It never deletes through a mount point.
 */
export async function eraseEntries(
  key: string,
  entries: string[],
  facts: HostFacts,
  signal: AbortSignal,
  nodeImage?: string,
): Promise<void> {
  const folder = volumeDirectory(key);
  for (const entry of entries) await removeAsRoot(join(folder, entry), facts, signal, nodeImage);
  await removeIfEmpty(folder);
  await removeIfEmpty(dirname(folder));
}

/** The user's data is mounted, as root, only into well-known images that contain `find`. */
const TRUSTED_IMAGE = /(^|\/)(kindest\/node|rancher\/k3s|kicbase(\/stable)?|busybox|alpine|debian|ubuntu):/;

/**
 * Removes a directory under Slipway's state directory, even if pods have left files there that belong to root. A
 * temporary container deletes those files. It uses an image that is already on this host: `image`, or else a node image
 * or a common base image.
 */
export async function removeAsRoot(path: string, facts: HostFacts, signal: AbortSignal, image?: string): Promise<void> {
  try {
    // `removeTree` refuses a directory that contains a mount. `find -xdev` alone would not detect a bind mount.
    return await removeTree(path, 'own');
  } catch (error) {
    if (!['EACCES', 'EPERM', 'ENOTEMPTY'].includes(codeOf(error) ?? '')) throw error;
    // The container runtime would follow a symlink and empty its target.
    if (!(await lstat(path)).isDirectory()) throw error;
  }

  let evidence = 'No container runtime with a node image or a base image is available.';
  for (const candidate of await localImages(facts, signal, image)) {
    const { code, stderr } = await exec([runtimeOf(facts), ...emptyingContainer(path, 'own', candidate)], { signal });
    if (code === 0) return removeTree(path, 'own');
    evidence = lastLines(stderr);
  }
  throw new SlipwayError('erase-needs-root', `${path} contains files of another user, which could not be deleted.`, {
    evidence,
    fix: `Run \`sudo rm -rf ${shellQuote(path)}\`, then run the same command again.`,
  });
}

async function localImages(facts: HostFacts, signal: AbortSignal, preferred?: string): Promise<string[]> {
  if (facts.runtime?.state !== 'running') return [];
  // Images are used by ID, because an image that was pulled by its digest has no tag.
  const listed = await runtime(facts, ['images', '--format', '{{.ID}} {{.Repository}}:{{.Tag}}'], { signal });
  const trusted = listed
    .split('\n')
    .map((line) => line.split(' '))
    .filter(([, name = '']) => TRUSTED_IMAGE.test(name))
    .map(([id = '']) => id);
  return [...new Set([...(preferred ? [preferred] : []), ...trusted])];
}
