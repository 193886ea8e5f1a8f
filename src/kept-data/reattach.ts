// The transaction that gives kept data back to a cluster. It also takes back a keep that was interrupted.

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
import { refuseDifferences, requireAsKept } from './fingerprint.ts';
import type { KeptVolume, Move } from './kept-format.ts';
import { directoryOf, findBytes, forgetKept, type KeptSet, writeKept } from './kept-store.ts';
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

/** Binds the same claims to the same bytes, and gives the agent its identity back. */
export function reattachStep(kept: KeptSet, place: VolumeOwner, cluster: Cluster): Step {
  const open = kept.transaction;
  return {
    id: 'data.reattach',
    title:
      open?.kind === 'keep'
        ? 'Take back the interrupted uninstall'
        : `Reattach the data kept on ${kept.keptAt.slice(0, 10)}`,
    timeoutMs: DEFAULT_TIMEOUT_MS + kept.volumes.length * 1_000,
    async apply(context) {
      const [kube, uid] = [await cluster.kube(context.signal), await cluster.uid()];
      if (open?.kind !== 'reattach' || open.boundIn !== uid) {
        await bindAll(kube, kept, place, uid, context);
        await writeKept({ ...kept, transaction: { kind: 'reattach', boundIn: uid } });
      }
      // Until here every volume was retained, so that a claim which was deleted meanwhile took no bytes with it.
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
  // What the cluster of an interrupted keep no longer has, its user has deleted.
  const waiting = open?.kind === 'keep' && open.uid === uid ? open.waiting : undefined;
  const isWaiting = (object: KubeObject): boolean => !waiting || waiting.includes(describe(object));
  const volumes = kept.volumes.filter(({ volume }) => isWaiting(volume));
  if (open?.kind === 'keep') await dropCopies(kept, place, live, context.signal);
  // The plan has said what was waived. A disk may have gone since, while the cluster was being made.
  await requireAsKept(kept, site.settings, () => {});
  const unmounted = volumes.flatMap(({ volume, node, onHost }) => {
    const isSame = !nodes || !onHost || pathOnHost(pathOf(volume as Volume) ?? '', node, nodes) === onHost;
    return isSame ? [] : `the nodes do not mount ${onHost} at ${pathOf(volume as Volume)}`;
  });
  const remedy =
    'Remove this cluster with --uninstall-cluster, which leaves the data kept, and install again with that mount.';
  refuseDifferences(unmounted, remedy, site.settings, context.warn);
  if (!open) await writeKept({ ...kept, transaction: { kind: 'reattach' } });

  const { namespaces = [], others = [] } = Object.groupBy(kept.objects.filter(isWaiting), ({ kind }) =>
    kind === NAMESPACES.kind ? 'namespaces' : 'others',
  );
  await mapConcurrent(namespaces, (namespace) => createUnlessThere(kube, namespace));
  const [claimed, inhabited] = [volumes.flatMap(({ claim }) => claim ?? []), others].map(
    (objects) => new Set(objects.map(({ metadata }) => metadata.namespace ?? 'default')),
  );
  for (const name of inhabited ?? []) await ensureNamespace(kube, name);
  // Not labelled as Slipway's: whatever the user had in it is theirs.
  for (const name of claimed ?? []) await createUnlessThere(kube, { ...NAMESPACES, metadata: { name } });

  const hostnames = nodeList.map(({ metadata }) => metadata.labels?.[HOSTNAME] ?? metadata.name);
  const liveByName = new Map(live.map((volume) => [volume.metadata.name, volume]));
  const claims = await mapConcurrent(volumes, async (each) => {
    const there = liveByName.get(each.volume.metadata.name);
    if (!there) {
      await makeUnlessThere(kept, each, context);
      await createUnlessThere(kube, volumeFor(each, kept, place, hostnames));
    }
    // A volume that has been bound knows its claim by UID, and would never take one that is made anew.
    if (!each.claim || (there?.spec?.claimRef?.uid && !(await kube.read(each.claim)))) return [];
    await createUnlessThere(kube, each.claim);
    return { claim: each.claim, volume: each.volume.metadata.name };
  });
  await mapConcurrent(claims.flat(), ({ claim, volume }) => awaitBinding(kube, claim, volume, context));
  // Last, so that a claim which had no volume cannot take another's.
  await mapConcurrent(others, (object) => createUnlessThere(kube, object));
}

/** An interrupted keep has copied volumes out of nodes that live on, and in which the originals are still in use. */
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

/** Reached only where the user has waived the check, or the directory was gone before. The kubelet would wait for ever. */
async function makeUnlessThere(kept: KeptSet, each: KeptVolume, { warn }: Activity): Promise<void> {
  if (!each.folder || !each.volume.metadata.annotations?.[PROVISIONED_BY] || (await findBytes(kept, each))) return;
  await makeEmptyVolume(join(directoryOf(kept), each.folder));
  warn('volumes.empty', `The ${describeVolume(each)} starts empty, since its data is not on this host.`);
}

/** The volume for the new cluster: its bytes may have moved, and its node may have another name. */
function volumeFor(
  { volume, claim, node, folder }: KeptVolume,
  kept: KeptSet,
  place: VolumeOwner,
  hostnames: string[],
): Volume {
  const placed =
    folder === undefined ? (volume as Volume) : withPath(volume as Volume, join(storageRoot(place), folder));
  const spec = { ...placed.spec };
  // A released volume keeps its old reference, without which any new claim could take it.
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
      throw new SlipwayError('claim-in-the-way', `The claim ${name} exists already, without the kept volume.`, {
        fix: 'Save what you need of that claim, delete it, and run the same command.',
      });
    }
    // Only while it waits, so that a timeout names a claim that is not bound.
    if (live.status?.phase !== 'Bound') progress(`Binding ${name}`);
    return live.status?.phase === 'Bound';
  });
}

/** A volume that has lost its claim stays retained, since the provisioner would erase it at once. */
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
        `The claim ${namespace}/${name} was deleted. Its data stays in the released volume ${volume.metadata.name}.`,
      );
    }
    const metadata = { annotations: { [FORMER_POLICY]: null } };
    await kube.patch(volume, { metadata, spec: { persistentVolumeReclaimPolicy: former } });
  });
}

async function createUnlessThere(kube: Kube, object: KubeObject): Promise<void> {
  await unlessStatus(409, kube.create(object));
}

/**
 * For a k3s cluster that still knows its volumes by their old paths: links, which no removal follows. It comes before
 * the start, or the kubelet would make empty directories in their place.
 */
export function putBackStep(kept: KeptSet): Step {
  return {
    id: 'data.put-back',
    title: `Put back the volumes kept on ${kept.keptAt.slice(0, 10)}`,
    async apply({ signal, receipt }) {
      if (!kept.transaction) await writeKept({ ...kept, transaction: { kind: 'reattach' } });
      for (const { from, to } of kept.moves) await linkBack(from, join(directoryOf(kept), to), signal);
      // A deletion that left k3s's service had removed nothing.
      await receipt.finish(CLUSTER_DELETED);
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
