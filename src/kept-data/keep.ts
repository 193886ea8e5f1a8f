import { doneIf, type Step } from '../engine/step.ts';
import { VERSION } from '../engine/version.ts';
import { volumeFolder } from '../host/paths.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { toRemember } from '../settings/resolve.ts';
import { KEPT_FORMAT } from './kept-format.ts';
import { entriesBeside, listKept, readKept, writeKept } from './kept-store.ts';
import { rescueFromK3s, rescueFromNodes } from './rescue.ts';
import { type Doomed, type Holdings, holdingsOf, holdingsOnDisk, type Place } from './survey.ts';
import { claimedVolumes, retain } from './volumes.ts';

/** In the host's receipt, which goes with the cluster. While it is there, the uninstall has not finished. */
export const SAVED_FROM_THIS_CLUSTER = { kind: 'kept-data', id: 'cluster', scope: 'cluster' } as const;

/** First Retain, then the list of what is where, then the bytes out of harm's way. Only then may the cluster go. */
export function keepSteps(place: Doomed, cluster: Cluster | undefined): { save: Step; rescue: Step } {
  const { distro, site } = place;
  const save: Step = {
    id: 'data.save',
    title: "Save the volumes' claims and the agent's identity",
    // With no API to ask, what an interrupted run has saved is better than anything that can be told now.
    inspect: async () => doneIf(!cluster && (await unlisted(place)).length === 0 && !!(await readKept(site.key))),
    async apply({ signal }) {
      const holdings = cluster ? await retainAndRead(await cluster.kube(signal), place) : await holdingsOnDisk(place);
      await site.receipt.record(SAVED_FROM_THIS_CLUSTER);
      await writeSet(place, holdings);
    },
  };

  const rescue: Step = {
    id: 'data.rescue',
    title: `Gather the volumes in ${volumeFolder(site.key)}`,
    timeoutMs: 6 * 3_600_000,
    inspect: async () => 'needed',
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

async function retainAndRead(kube: Kube, place: Doomed): Promise<Holdings> {
  const found = await mapConcurrent(await claimedVolumes(kube), async (each) => ({
    ...each,
    volume: await retain(kube, each.volume),
  }));
  return holdingsOf(kube, place, found);
}

async function unlisted({ site }: Place): Promise<string[]> {
  return entriesBeside(site.key, await listKept());
}

/** Adds to a set that is still waiting to be reattached, so that nothing which was kept is forgotten. */
async function writeSet(place: Doomed, holdings: Holdings): Promise<void> {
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
    format: KEPT_FORMAT,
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
