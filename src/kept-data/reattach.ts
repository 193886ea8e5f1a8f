// The transaction that reattaches kept data to a cluster. It also undoes an interrupted `uninstall --keep-data`.

import { join } from 'node:path';
import { CLUSTER_DELETED } from '../distros/distro.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity, Step } from '../engine/plan.ts';
import { DEFAULT_TIMEOUT_MS } from '../engine/runner.ts';
import { isWithin } from '../host/facts/disks.ts';
import { linkBack, unfinishedCopyOf } from '../host/move.ts';
import { ensureNamespace, mapConcurrent } from '../kube/apply.ts';
import { type Kube, unlessStatus } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { CLAIMS, describe, type KubeObject, NAMESPACES, NODES, VOLUMES, type Volume } from '../kube/objects.ts';
import { waitForObject } from '../kube/watch.ts';
import { eraseEntries } from './erase.ts';
import { refuseDifferences, verifyKeptData } from './fingerprint.ts';
import type { KeptVolume, Move } from './kept-format.ts';
import { directoryOf, findVolumeData, forgetKept, type KeptSet, writeKept } from './kept-store.ts';
import { makeEmptyVolume } from './missing.ts';
import { pathOnHost, storageRoot, type VolumeOwner } from './placement.ts';
import {
  describeVolume,
  FORMER_POLICY,
  HOSTNAME,
  listVolumes,
  PROVISIONED_BY,
  pathOf,
  pinnedTo,
  withPath,
} from './volumes.ts';

/** Binds the same PVCs to the same data, and restores the agent's identity. */
export function reattachStep(kept: KeptSet, place: VolumeOwner, cluster: Cluster): Step {
  const open = kept.transaction;
  return {
    id: 'data.reattach',
    title:
      open?.kind === 'keep'
        ? 'Undo the interrupted uninstall'
        : `Reattach the data kept on ${kept.keptAt.slice(0, 10)}`,
    timeoutMs: DEFAULT_TIMEOUT_MS + kept.volumes.length * 1_000,
    async apply(context) {
      const [kube, uid] = [await cluster.kube(context.signal), await cluster.uid()];
      if (open?.kind !== 'reattach' || open.boundIn !== uid) {
        await bindAll(kube, kept, place, uid, context);
        await writeKept({ ...kept, transaction: { kind: 'reattach', boundIn: uid } });
      }
      // Until now every PV was set to Retain, so that deleting a PVC in the meantime did not delete its data.
      await restorePolicies(kube, kept, context);
      await forgetKept(kept.name);
    },
  };
}

async function bindAll(kube: Kube, kept: KeptSet, place: VolumeOwner, uid: string, context: Activity): Promise<void> {
  const { distro, site } = place;
  const open = kept.transaction;
  const [live, nodeList, nodes] = await Promise.all([
    kube.list(VOLUMES),
    kube.list(NODES),
    distro.nodes?.(site, context.signal),
  ]);
  // If this is still the cluster of the interrupted uninstall, a missing object was deleted by the user and is not
  // recreated.
  const waiting = open?.kind === 'keep' && open.uid === uid ? open.waiting : undefined;
  const isWaiting = (object: KubeObject): boolean => !waiting || waiting.includes(describe(object));
  const volumes = kept.volumes.filter(({ volume }) => isWaiting(volume));
  if (open?.kind === 'keep') await dropCopies(kept, place, live, context.signal);
  // The data is checked again, because a disk may have been unmounted while the cluster was created. The plan has
  // already warned about skipped checks.
  await verifyKeptData(kept, site.settings, () => {});
  const unmounted = volumes.flatMap(({ volume, node, onHost }) => {
    const isSame = !nodes || !onHost || pathOnHost(pathOf(volume as Volume) ?? '', node, nodes) === onHost;
    return isSame ? [] : `the nodes do not mount ${onHost} at ${pathOf(volume as Volume)}`;
  });
  const remedy =
    'Remove this cluster with --uninstall-cluster, which does not delete the kept data, and install again with that mount.';
  refuseDifferences(unmounted, remedy, site.settings, context.warn);
  if (!open) await writeKept({ ...kept, transaction: { kind: 'reattach' } });

  const { namespaces = [], others = [] } = Object.groupBy(kept.objects.filter(isWaiting), ({ kind }) =>
    kind === NAMESPACES.kind ? 'namespaces' : 'others',
  );
  await mapConcurrent(namespaces, (namespace) => createIfAbsent(kube, namespace));
  const [claimed, inhabited] = [volumes.flatMap(({ claim }) => claim ?? []), others].map(
    (objects) => new Set(objects.map(({ metadata }) => metadata.namespace ?? 'default')),
  );
  for (const name of inhabited ?? []) await ensureNamespace(kube, name);
  // These namespaces do not get Slipway's label, because their contents belong to the user.
  for (const name of claimed ?? []) await createIfAbsent(kube, { ...NAMESPACES, metadata: { name } });

  const hostnames = nodeList.map(({ metadata }) => metadata.labels?.[HOSTNAME] ?? metadata.name);
  const liveByName = new Map(live.map((volume) => [volume.metadata.name, volume]));
  const claims = await mapConcurrent(volumes, async (each) => {
    const there = liveByName.get(each.volume.metadata.name);
    if (!there) {
      await createMissingDirectory(kept, each, context);
      await createIfAbsent(kube, volumeFor(each, kept, place, hostnames));
    }
    // A PV that was bound refers to its PVC by UID, and would never bind to a recreated PVC.
    if (!each.claim || (there?.spec?.claimRef?.uid && !(await kube.read(each.claim)))) return [];
    await createIfAbsent(kube, each.claim);
    return { claim: each.claim, volume: each.volume.metadata.name };
  });
  await mapConcurrent(claims.flat(), ({ claim, volume }) => awaitBinding(kube, claim, volume, context));
  // These are created last, so that an unbound PVC cannot bind to the PV of another PVC.
  await mapConcurrent(others, (object) => createIfAbsent(kube, object));
}

/** Deletes the copies that an interrupted uninstall made, if the nodes still exist and still use the original data. */
async function dropCopies(
  kept: KeptSet,
  { distro, site }: VolumeOwner,
  live: Volume[],
  signal: AbortSignal,
): Promise<void> {
  const isInUse = ({ from }: Move): boolean => live.some((volume) => isWithin(pathOf(volume) ?? '', from));
  const copies =
    distro.type === 'k3s' ? [] : kept.moves.filter(isInUse).flatMap(({ to }) => [to, unfinishedCopyOf(to)]);
  if (copies.length > 0) await eraseEntries(site.key, copies, site.facts, signal, site.settings.nodeImage);
}

/**
 * A directory is missing here only if the user skipped the check, or if it was missing before. The kubelet would wait
 * for it for ever.
 */
async function createMissingDirectory(kept: KeptSet, each: KeptVolume, { warn }: Activity): Promise<void> {
  if (!each.folder || !each.volume.metadata.annotations?.[PROVISIONED_BY] || (await findVolumeData(kept, each))) return;
  await makeEmptyVolume(join(directoryOf(kept), each.folder));
  warn('volumes.empty', `The ${describeVolume(each)} starts empty, since its data is not on this host.`);
}

/** Adapts the PV to the new cluster, because its data may have moved and its node may have a different name. */
function volumeFor(
  { volume, claim, node, folder }: KeptVolume,
  kept: KeptSet,
  place: VolumeOwner,
  hostnames: string[],
): Volume {
  const placed =
    folder === undefined ? (volume as Volume) : withPath(volume as Volume, join(storageRoot(place), folder));
  const spec = { ...placed.spec };
  // A released PV keeps its old claimRef, because without it any new PVC could bind to the PV.
  if (claim) spec.claimRef = { namespace: claim.metadata.namespace, name: claim.metadata.name };
  const wasThisHost = folder !== undefined || node === kept.settings.nodeName;
  const home =
    place.distro.type === 'k3s'
      ? place.site.settings.nodeName
      : (hostnames.find((each) => each === node) ?? hostnames[0]);
  if (node && home && wasThisHost) spec.nodeAffinity = pinnedTo(home);
  return { ...placed, spec };
}

async function awaitBinding(kube: Kube, claim: KubeObject, volume: string, { progress }: Activity): Promise<void> {
  const name = `${claim.metadata.namespace}/${claim.metadata.name}`;
  await waitForObject(kube, CLAIMS, claim.metadata, (live) => {
    if (live?.spec?.volumeName !== volume) {
      throw new SlipwayError(
        'claim-in-the-way',
        `The PVC ${name} already exists, and is not bound to the kept volume.`,
        {
          fix: 'Copy any data that you need from that PVC, delete the PVC, and run the same command.',
        },
      );
    }
    // Progress is reported only while waiting, so that a timeout names a PVC that is not bound.
    if (live.status?.phase !== 'Bound') progress(`Binding ${name}`);
    return live.status?.phase === 'Bound';
  });
}

/**
 * A PV whose PVC was deleted keeps the Retain policy, because the provisioner would otherwise delete its data
 * immediately.
 */
async function restorePolicies(kube: Kube, kept: KeptSet, { warn }: Activity): Promise<void> {
  const hadClaim = new Set(kept.volumes.flatMap(({ volume, claim }) => (claim ? volume.metadata.name : [])));
  const volumes = (await listVolumes(kube)).volumes.filter(({ volume }) => hadClaim.has(volume.metadata.name));
  await mapConcurrent(volumes, async ({ volume, claim }) => {
    const former = volume.metadata.annotations?.[FORMER_POLICY];
    if (!former) return;
    if (!claim) {
      const { namespace, name } = volume.spec?.claimRef ?? {};
      return warn(
        'volumes.released',
        `The PVC ${namespace}/${name} was deleted. Its data is kept in the released PV ${volume.metadata.name}.`,
      );
    }
    const metadata = { annotations: { [FORMER_POLICY]: null } };
    await kube.patch(volume, { metadata, spec: { persistentVolumeReclaimPolicy: former } });
  });
}

async function createIfAbsent(kube: Kube, object: KubeObject): Promise<void> {
  await unlessStatus(409, kube.create(object));
}

/**
 * For a k3s cluster whose PVs still have their old paths: creates symlinks there, which no removal follows. It runs
 * before k3s starts, because the kubelet would otherwise create empty directories at those paths.
 */
export function putBackStep(kept: KeptSet): Step {
  return {
    id: 'data.put-back',
    title: `Restore the volumes kept on ${kept.keptAt.slice(0, 10)}`,
    async apply({ signal, receipt }) {
      if (!kept.transaction) await writeKept({ ...kept, transaction: { kind: 'reattach' } });
      for (const { from, to } of kept.moves) await linkBack(from, join(directoryOf(kept), to), signal);
      // If k3s's service still exists, the interrupted deletion had not removed anything.
      await receipt.finish(CLUSTER_DELETED);
    },
  };
}

/** A worker's PVCs still exist in its cluster, so only the list of kept data has to be deleted. */
export function returnToWorkerStep(kept: KeptSet): Step {
  return {
    id: 'data.reattach',
    title: 'Reattach the kept volumes to the cluster',
    apply: () => forgetKept(kept.name),
  };
}
