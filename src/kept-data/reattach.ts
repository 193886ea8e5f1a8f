import { rename } from 'node:fs/promises';
import { join } from 'node:path';
import { monitoringClaims } from '../addons/monitoring/storage.ts';
import { identityMaps } from '../agent/identity.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { exists } from '../host/files.ts';
import { linkBack } from '../host/move.ts';
import { ensureNamespace, mapConcurrent, removeAll } from '../kube/apply.ts';
import { type Kube, unlessStatus } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { CLAIMS, type KubeObject, NAMESPACES, NODES, VOLUMES, type Volume } from '../kube/objects.ts';
import { waitForObject } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import { SAVED_FROM_THIS_CLUSTER } from './keep.ts';
import { folderOf, forgetKept, type KeptSet, type KeptVolume, writeKept } from './kept-store.ts';
import { storageRoot, type VolumeOwner } from './survey.ts';
import { FORMER_POLICY, HOSTNAME, pinnedTo, portable, retain } from './volumes.ts';

/** Binds the same claims to the same bytes, and gives the agent its identity back. */
export function reattachStep(kept: KeptSet, place: VolumeOwner, cluster: Cluster): Step {
  return {
    id: 'data.reattach',
    title: `Reattach the data kept on ${kept.keptAt.slice(0, 10)}`,
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const namespaces = kept.objects.filter(({ kind }) => kind === NAMESPACES.kind);
      await mapConcurrent(namespaces, (namespace) => createUnlessThere(kube, namespace));
      await mapConcurrent(
        kept.objects.filter((object) => !namespaces.includes(object)),
        async (object) => {
          await ensureNamespace(kube, object.metadata.namespace ?? 'default');
          await createUnlessThere(kube, object);
        },
      );
      const hostnames = (await kube.list(NODES)).map(({ metadata }) => metadata.labels?.[HOSTNAME] ?? metadata.name);
      await mapConcurrent(kept.volumes, (each) => bind(kube, each, volumeFor(each, kept, place, hostnames), context));
      await forgetKept(kept.name);
      await context.receipt.forget(SAVED_FROM_THIS_CLUSTER.kind, SAVED_FROM_THIS_CLUSTER.id);
    },
  };
}

/**
 * For a cluster that still knows its volumes by their old paths: links, which no removal follows. It comes before the
 * start, or the kubelet would make empty directories in their place.
 */
export function putBackStep(kept: KeptSet): Step {
  return {
    id: 'data.put-back',
    title: `Put back the volumes kept on ${kept.keptAt.slice(0, 10)}`,
    async apply() {
      for (const { folder = '', movedFrom } of kept.volumes)
        if (movedFrom) await linkBack(movedFrom, join(folderOf(kept), folder));
    },
  };
}

/** A worker's claims never left its cluster. */
export function returnToWorkerStep(kept: KeptSet): Step {
  return {
    id: 'data.reattach',
    title: 'Hand the kept volumes back to the cluster',
    apply: () => forgetKept(kept.name),
  };
}

/** For --fresh. The folders are renamed, since minikube would hand a new claim of the same name the old one. */
export function setAsideStep(kept: KeptSet): Step {
  const stamp = kept.keptAt.replace(/\D/g, '').slice(0, 14);
  const aside = (entry: string): string => entry.replace(/^[^/]+/, `$&.kept-${stamp}`);
  return {
    id: 'data.set-aside',
    title: `Set aside the data kept on ${kept.keptAt.slice(0, 10)}`,
    async apply() {
      const volumes = kept.volumes.map((each) => ({ ...each, folder: each.folder && aside(each.folder) }));
      await writeKept({
        ...kept,
        name: `${kept.name}.${stamp}`,
        reattach: false,
        entries: kept.entries.map(aside),
        volumes,
      });
      for (const entry of kept.entries) {
        const path = join(folderOf(kept), entry);
        if (await exists(path)) await rename(path, join(folderOf(kept), aside(entry)));
      }
      await forgetKept(kept.name);
    },
  };
}

/** The volume for the new cluster: its bytes may have moved, and its node may have another name. */
function volumeFor(
  { volume, claim, node, folder }: KeptVolume,
  kept: KeptSet,
  place: VolumeOwner,
  hostnames: string[],
): Volume {
  const spec = { ...(volume as Volume).spec };
  // A released volume keeps its old reference, without which any new claim could take it.
  if (claim) spec.claimRef = { namespace: claim.metadata.namespace, name: claim.metadata.name };
  if (folder !== undefined) {
    const path = join(storageRoot(place), folder);
    Object.assign(spec, spec.local ? { local: { ...spec.local, path } } : { hostPath: { ...spec.hostPath, path } });
  }
  const wasThisHost = folder !== undefined || node === kept.settings.nodeName;
  const home =
    place.distro.type === 'k3s'
      ? place.site.settings.nodeName
      : (hostnames.find((each) => each === node) ?? hostnames[0]);
  if (node && home && wasThisHost) spec.nodeAffinity = pinnedTo(home);
  return { ...volume, spec } as Volume;
}

async function bind(kube: Kube, { claim }: KeptVolume, volume: Volume, { progress }: Activity): Promise<void> {
  await createUnlessThere(kube, volume);
  if (!claim) return;
  const { namespace = 'default', name } = claim.metadata;
  // Not labelled as Slipway's: whatever the user had in it is theirs.
  await createUnlessThere(kube, { ...NAMESPACES, metadata: { name: namespace } });
  await createUnlessThere(kube, claim);
  progress(`Binding ${namespace}/${name}`);
  await waitForObject(kube, CLAIMS, claim.metadata, (live) => {
    if (live?.spec?.volumeName === volume.metadata.name) return live.status?.phase === 'Bound';
    throw new SlipwayError(
      'claim-in-the-way',
      `The claim ${namespace}/${name} exists already, without the kept volume.`,
      {
        fix: 'Save what you need of that claim, delete it, and run the same command.',
      },
    );
  });
  const former = volume.metadata.annotations?.[FORMER_POLICY];
  if (former)
    await kube.patch(volume, {
      metadata: { annotations: { [FORMER_POLICY]: null } },
      spec: { persistentVolumeReclaimPolicy: former },
    });
}

async function createUnlessThere(kube: Kube, object: KubeObject): Promise<void> {
  await unlessStatus(409, kube.create(object));
}

/** In the cluster's receipt, between an uninstall that kept data there and the next install. */
export const KEPT_IN_CLUSTER = { kind: 'kept-data', id: 'app', scope: 'app' } as const;

export async function hasKeptData(cluster: Cluster): Promise<boolean> {
  return !!(await cluster.receipt()).find(KEPT_IN_CLUSTER.kind, KEPT_IN_CLUSTER.id);
}

/** Data that was kept in the cluster is found by its names. With --fresh it gives those up, and nothing is erased. */
export function resumeInClusterStep(cluster: Cluster, settings: Settings): Step {
  return {
    id: 'data.resume',
    title: settings.fresh ? 'Set aside the kept volumes and identity' : 'Take up the kept volumes and identity',
    inspect: async () => doneIf(!(await hasKeptData(cluster))),
    async apply({ signal, warn }) {
      if (settings.fresh) await setAside(await cluster.kube(signal), settings, warn);
      await (await cluster.receipt()).forget(KEPT_IN_CLUSTER.kind, KEPT_IN_CLUSTER.id);
    },
  };
}

async function setAside(kube: Kube, settings: Settings, warn: (text: string) => void): Promise<void> {
  const claims = await monitoringClaims(kube, settings.monitoringNamespace);
  for (const { metadata, spec } of claims) {
    const volume = spec?.volumeName && (await kube.get(VOLUMES, spec.volumeName));
    if (!volume) continue;
    await retain(kube, volume);
    warn(`The data of ${metadata.name} stays in the released volume ${volume.metadata.name}.`);
  }
  const identities = await identityMaps(kube, settings.namespace);
  for (const identity of identities) {
    const { name, namespace } = identity.metadata;
    await kube.apply({ ...portable(identity), metadata: { name: `${name}-set-aside`, namespace } });
  }
  await removeAll(kube, [...claims, ...identities]);
}
