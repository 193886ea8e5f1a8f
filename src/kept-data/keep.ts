import { rename } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { runtime } from '../distros/containers/runtime.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { VERSION } from '../engine/version.ts';
import { exists, makeFolder, namesIn } from '../host/files.ts';
import { moveFolder } from '../host/move.ts';
import { volumeFolder } from '../host/paths.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { NODES, type Volume } from '../kube/objects.ts';
import { toRemember } from '../settings/resolve.ts';
import { removeAsRoot } from './erase.ts';
import { folderOf, KEPT_FORMAT, type KeptSet, readKept, unlistedEntries, writeKept } from './kept-store.ts';
import {
  type Doomed,
  readInventory,
  readInventoryFromDisk,
  storageRoot,
  type VolumeInventory,
  type VolumeOwner,
} from './survey.ts';
import { claimedVolumes, pathOf, retain } from './volumes.ts';

/** In the host's receipt, which goes with the cluster. While it is there, the uninstall has not finished. */
export const SAVED_FROM_THIS_CLUSTER = { kind: 'kept-data', id: 'cluster', scope: 'cluster' } as const;

/** First Retain, then the list of what is where, then the bytes out of harm's way. Only then may the cluster go. */
export function keepSteps(place: Doomed, cluster: Cluster | undefined): { save: Step; rescue: Step } {
  const { distro, site } = place;
  const save: Step = {
    id: 'data.save',
    title: "Save the volumes' claims and the agent's identity",
    // With no API to ask, what an interrupted run has saved is better than anything that can be told now.
    inspect: async () =>
      doneIf(!cluster && (await unlistedEntries(site.key)).length === 0 && !!(await readKept(site.key))),
    async apply({ signal }) {
      const inventory = cluster
        ? await retainAndRead(await cluster.kube(signal), place)
        : await readInventoryFromDisk(place);
      await site.receipt.record(SAVED_FROM_THIS_CLUSTER);
      await writeSet(place, inventory);
    },
  };

  const rescue: Step = {
    id: 'data.rescue',
    title: `Gather the volumes in ${volumeFolder(site.key)}`,
    timeoutMs: 6 * 3_600_000,
    async apply(context) {
      const saved = await readKept(site.key);
      if (saved)
        await (distro.type === 'k3s'
          ? rescueFromK3s(saved, place, context)
          : rescueFromNodes(saved, place, cluster, context));
    },
  };
  return { save, rescue };
}

async function retainAndRead(kube: Kube, place: Doomed): Promise<VolumeInventory> {
  const found = await mapConcurrent(await claimedVolumes(kube), async (each) => ({
    ...each,
    volume: await retain(kube, each.volume),
  }));
  return readInventory(kube, place, found);
}

/** Adds to a set that is still waiting to be reattached, so that nothing which was kept is forgotten. */
async function writeSet(place: Doomed, inventory: VolumeInventory): Promise<void> {
  const { distro, site } = place;
  const earlier = await readKept(site.key);
  const volumes = newestOfEach(
    [...(earlier?.volumes ?? []), ...inventory.volumes],
    ({ volume }) => volume.metadata.name,
  );
  const objects = newestOfEach(
    [...(earlier?.objects ?? []), ...inventory.objects],
    ({ kind, metadata }) => `${kind}/${metadata.namespace}/${metadata.name}`,
  );
  const inUse = volumes.flatMap(({ folder }) => folder?.split('/')[0] || []);
  await writeKept({
    name: site.key,
    format: KEPT_FORMAT,
    slipway: VERSION,
    keptAt: new Date().toISOString(),
    cluster: { type: distro.type, name: site.name, role: site.receipt.cluster.role },
    reattach: true,
    settings: toRemember(site.settings, 'host'),
    entries: [...new Set([...(earlier?.entries ?? []), ...(await unlistedEntries(site.key)), ...inUse])],
    volumes,
    objects,
  });
}

function newestOfEach<T>(items: T[], nameOf: (item: T) => string): T[] {
  return [...new Map(items.map((item) => [nameOf(item), item])).values()];
}

/** Moves what would be erased in k3s's storage folder, whatever the API said: the host may have been renamed. */
async function rescueFromK3s(saved: KeptSet, { site, erases }: Doomed, { signal, progress }: Activity): Promise<void> {
  const storage = join(site.settings.dataDir, 'storage');
  const found = (await namesIn(storage)).filter(
    (name) => erases(join(storage, name)) && name !== 'lost+found' && !name.endsWith('.moved'),
  );
  const volumes = saved.volumes.map((each) => {
    const path = pathOf(each.volume as Volume) ?? '';
    const isHere = found.some((name) => join(storage, name) === path);
    return isHere && !each.movedFrom ? { ...each, folder: basename(path), movedFrom: path } : each;
  });
  const entries = [...new Set([...saved.entries, ...found, ...(await unlistedEntries(site.key))])];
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
async function rescueFromNodes(
  saved: KeptSet,
  place: VolumeOwner,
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
  place: VolumeOwner,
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
