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

/** The transaction of `data purge`. From its first write, no install takes what is left for the data. */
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

/** Erases entries of a cluster's volume folder, whoever owns their files, and never through a mount. */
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

/** Only images that are known to hold `find` are given the user's data, as root. */
const TRUSTED_IMAGE = /(^|\/)(kindest\/node|rancher\/k3s|kicbase(\/stable)?|busybox|alpine|debian|ubuntu):/;

/**
 * Removes a folder under Slipway's state folder, also where pods have left files that belong to root. Those go through
 * a throwaway container of an image that is here already: `image`, or else a node image or a common base image.
 */
export async function removeAsRoot(path: string, facts: HostFacts, signal: AbortSignal, image?: string): Promise<void> {
  try {
    // It refuses a folder with a mount in it, which `-xdev` alone could not tell from a folder if it is a bind mount.
    return await removeTree(path, 'own');
  } catch (error) {
    if (!['EACCES', 'EPERM', 'ENOTEMPTY'].includes(codeOf(error) ?? '')) throw error;
    // The runtime would follow a link, and empty what it leads to.
    if (!(await lstat(path)).isDirectory()) throw error;
  }

  let evidence = 'No container runtime with a node image or a base image is at hand.';
  for (const candidate of await localImages(facts, signal, image)) {
    const { code, stderr } = await exec([runtimeOf(facts), ...emptyingContainer(path, 'own', candidate)], { signal });
    if (code === 0) return removeTree(path, 'own');
    evidence = lastLines(stderr);
  }
  throw new SlipwayError('erase-needs-root', `${path} holds files of another user, which could not be erased.`, {
    evidence,
    fix: `Run \`sudo rm -rf ${shellQuote(path)}\`, then the same command.`,
  });
}

async function localImages(facts: HostFacts, signal: AbortSignal, preferred?: string): Promise<string[]> {
  if (facts.runtime?.state !== 'running') return [];
  // By ID, since an image that was pulled by its digest has no tag.
  const listed = await runtime(facts, ['images', '--format', '{{.ID}} {{.Repository}}:{{.Tag}}'], { signal });
  const trusted = listed
    .split('\n')
    .map((line) => line.split(' '))
    .filter(([, name = '']) => TRUSTED_IMAGE.test(name))
    .map(([id = '']) => id);
  return [...new Set([...(preferred ? [preferred] : []), ...trusted])];
}
