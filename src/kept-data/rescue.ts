import { rename } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { removeAsRoot } from '../distros/containers/erase.ts';
import { runtime } from '../distros/containers/runtime.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { exists, makeFolder, namesIn } from '../host/files.ts';
import { moveFolder } from '../host/move.ts';
import { volumeFolder } from '../host/paths.ts';
import type { Cluster } from '../kube/cluster.ts';
import { NODES, type Volume } from '../kube/resources.ts';
import { entriesBeside, folderOf, type KeptSet, listKept, writeKept } from './kept-store.ts';
import { type Doomed, type Place, storageRoot } from './survey.ts';
import { pathOf } from './volumes.ts';

/** Moves what would be erased in k3s's storage folder, whatever the API said: the host may have been renamed. */
export async function rescueFromK3s(
  saved: KeptSet,
  { site, erases }: Doomed,
  { signal, progress }: Activity,
): Promise<void> {
  const storage = join(site.settings.dataDir, 'storage');
  const found = (await namesIn(storage)).filter(
    (name) => erases(join(storage, name)) && name !== 'lost+found' && !name.endsWith('.moved'),
  );
  const volumes = saved.volumes.map((each) => {
    const path = pathOf(each.volume as Volume) ?? '';
    const isHere = found.some((name) => join(storage, name) === path);
    return isHere && !each.movedFrom ? { ...each, folder: basename(path), movedFrom: path } : each;
  });
  const entries = [...new Set([...saved.entries, ...found, ...(await entriesBeside(site.key, await listKept()))])];
  await writeKept({ ...saved, volumes, entries });

  const moves = new Map(
    volumes.flatMap(({ movedFrom, folder = '' }) => (movedFrom ? [[movedFrom, folder] as const] : [])),
  );
  for (const name of found) if (!moves.has(join(storage, name))) moves.set(join(storage, name), name);
  for (const [from, folder] of moves) {
    progress(from);
    await moveFolder(from, join(folderOf(saved), folder), signal);
  }
}

/** Volumes that were made by hand lie inside a node container, which goes whole. */
export async function rescueFromNodes(
  saved: KeptSet,
  place: Place,
  cluster: Cluster | undefined,
  activity: Activity,
): Promise<void> {
  const { signal, progress } = activity;
  for (const { movedFrom, folder = '', node } of saved.volumes) {
    if (!movedFrom) continue;
    progress(movedFrom);
    const copy = join(folderOf(saved), folder);
    if (cluster) {
      const nodes = node
        ? [node]
        : (await (await cluster.kube(signal)).list(NODES)).map(({ metadata }) => metadata.name);
      const wasThere = await copyOut(place, nodes, movedFrom, folder, signal);
      if (!wasThere) await makeFolder(copy);
    } else if (!(await exists(copy))) {
      throw new SlipwayError('volume-not-saved', `${movedFrom} lies inside a node, and the cluster does not answer.`, {
        fix: 'Start the cluster with `slipway install`, then run the same command.',
      });
    }
  }
}

/** Copies within the first of these nodes that has the path, as root, so that files keep their owners. */
async function copyOut(
  place: Place,
  nodes: string[],
  from: string,
  name: string,
  signal: AbortSignal,
): Promise<boolean> {
  const { facts, key, settings } = place.site;
  const copy = join(volumeFolder(key), name);
  const script = ['sh', '-c', 'test -e "$1" || exit 0; cp -a "$1" "$2.partial" && echo copied', 'copy'];
  await removeAsRoot(`${copy}.partial`, facts, signal, settings.nodeImage);
  for (const node of nodes) {
    if (!(await runtime(facts, ['exec', node, ...script, from, join(storageRoot(place), name)], { signal }))) continue;
    await removeAsRoot(copy, facts, signal, settings.nodeImage);
    await rename(`${copy}.partial`, copy);
    return true;
  }
  return false;
}
