import { join } from 'node:path';
import { copyInNode } from '../distros/containers/copy-out.ts';
import { K3S_STOPPED } from '../distros/k3s/removal.ts';
import { doneIf, type Step } from '../engine/step.ts';
import { VERSION } from '../engine/version.ts';
import { exists } from '../host/files.ts';
import { moveFolder } from '../host/move.ts';
import { volumeFolder } from '../host/paths.ts';
import { sideBySide } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { NODES } from '../kube/resources.ts';
import { toRemember } from '../settings/resolve.ts';
import type { KeptVolume } from './kept-format.ts';
import { entriesBeside, listKept, readKept, writeKept } from './kept-store.ts';
import { type Holdings, holdingsOf, holdingsOnDisk, type Place, storageRoot } from './survey.ts';
import { claimedVolumes, retain } from './volumes.ts';

export const DATA_SAVED = 'data.save';
export const DATA_RESCUED = 'data.rescue';

/** First Retain, then the list of what is where, then the bytes out of harm's way. Only then may the cluster go. */
export function keepSteps(place: Place, cluster: Cluster | undefined): Step[] {
  const { distro, site } = place;
  const save: Step = {
    id: DATA_SAVED,
    title: "Save the volumes' claims and the agent's identity",
    // With no API to ask, what an interrupted run has saved is better than anything that can be told now.
    inspect: async () => doneIf(!cluster && (await unlisted(place)).length === 0 && !!(await readKept(site.key))),
    async apply({ signal, warn }) {
      const holdings = cluster ? await retainAndRead(await cluster.kube(signal), place) : await holdingsOnDisk(place);
      if (!cluster && site.receipt.cluster.role !== 'worker' && holdings.volumes.length > 0) {
        warn(
          "The cluster does not answer, so claims are told from their folders' names: their sizes, labels and generated passwords are lost.",
        );
      }
      await writeSet(place, holdings);
    },
  };

  const toMove = async (): Promise<KeptVolume[]> => {
    const moved = (await readKept(site.key))?.volumes.filter(({ movedFrom }) => movedFrom) ?? [];
    const there = await Promise.all(moved.map(({ folder = '' }) => exists(join(volumeFolder(site.key), folder))));
    return moved.filter((_, index) => !there[index]);
  };
  const rescue: Step = {
    id: DATA_RESCUED,
    title: `Gather the volumes in ${volumeFolder(site.key)}`,
    needs: [DATA_SAVED, K3S_STOPPED],
    timeoutMs: 6 * 3_600_000,
    inspect: async () => doneIf((await toMove()).length === 0),
    async apply({ signal, progress }) {
      const nodes = distro.type !== 'k3s' && cluster ? await (await cluster.kube(signal)).list(NODES) : [];
      for (const { movedFrom = '', folder = '', node } of await toMove()) {
        progress(movedFrom);
        const holders = node ? [node] : nodes.map(({ metadata }) => metadata.name);
        if (distro.type === 'k3s') await moveFolder(movedFrom, join(volumeFolder(site.key), folder), signal);
        else await copyInNode(site.facts, holders, movedFrom, join(storageRoot(place), folder), signal);
      }
    },
  };
  return [save, rescue];
}

async function retainAndRead(kube: Kube, place: Place): Promise<Holdings> {
  const found = await sideBySide(await claimedVolumes(kube), async (each) => ({
    ...each,
    volume: await retain(kube, each.volume),
  }));
  return holdingsOf(kube, place, found);
}

async function unlisted({ site }: Place): Promise<string[]> {
  return entriesBeside(site.key, await listKept());
}

/** Adds to a set that is still waiting to be reattached, so that nothing which was kept is forgotten. */
async function writeSet(place: Place, holdings: Holdings): Promise<void> {
  const { distro, site } = place;
  const earlier = await readKept(site.key);
  const volumes = newestOfEach(
    [...(earlier?.volumes ?? []), ...holdings.volumes],
    ({ volume }) => volume.metadata.name,
  );
  const objects = newestOfEach(
    [...(earlier?.objects ?? []), ...holdings.objects],
    ({ kind, metadata }) => `${kind}/${metadata.namespace}/${metadata.name}`,
  );
  const inUse = volumes.flatMap(({ folder }) => folder?.split('/')[0] || []);
  await writeKept({
    name: site.key,
    format: 1,
    slipway: VERSION,
    keptAt: new Date().toISOString(),
    cluster: { type: distro.type, name: site.name, role: site.receipt.cluster.role },
    reattach: true,
    settings: toRemember(site.settings, 'host'),
    entries: [...new Set([...(earlier?.entries ?? []), ...(await unlisted(place)), ...inUse])],
    volumes,
    objects,
  });
}

function newestOfEach<T>(items: T[], nameOf: (item: T) => string): T[] {
  return [...new Map(items.map((item) => [nameOf(item), item])).values()];
}
