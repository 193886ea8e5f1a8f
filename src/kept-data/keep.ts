// The transaction of --keep-data. It writes the list of kept data, sets the PVs to Retain, and moves their data out of
// the paths that will be deleted. After the cluster is deleted, it takes their fingerprints.

import { rename } from 'node:fs/promises';
import { join } from 'node:path';
import { runtime } from '../distros/containers/runtime.ts';
import { CLUSTER_DELETED, type LocalCluster, type Nodes } from '../distros/distro.ts';
import { holdAtBoot } from '../distros/k3s/service.ts';
import { SlipwayError } from '../engine/errors.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import { isWithin } from '../host/facts/disks.ts';
import { exists, makeDirectory } from '../host/files.ts';
import { flushFileSystems, moveDirectory, unfinishedCopyOf } from '../host/move.ts';
import { volumeDirectory } from '../host/paths.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { Cluster } from '../kube/cluster.ts';
import { VOLUMES } from '../kube/objects.ts';
import { removeAsRoot } from './erase.ts';
import { takeFingerprints } from './fingerprint.ts';
import type { KeptVolume, Move } from './kept-format.ts';
import { directoryOf, findVolumeData, type KeptSet, readKept, writeKept } from './kept-store.ts';
import { type ClusterToDelete, storageRoot } from './placement.ts';
import { type Survey, survey } from './survey.ts';
import { describeVolume, PROVISIONED_BY, retain } from './volumes.ts';

const MOVE_WITHIN_MS = 6 * 3_600_000;

export function keepSteps(place: ClusterToDelete, cluster: Cluster | undefined): { save: Step; rescue: Step } {
  const { site, nodes } = place;
  const save: Step = {
    id: 'data.save',
    title: 'Save the PVCs and other objects for the next install',
    // If the API is unreachable, the next step adds the volumes on disk to the list that an interrupted run saved.
    inspect: async () => doneIf(!cluster && (await readKept(site.key))?.transaction?.kind === 'keep'),
    async apply({ signal }) {
      const kube = await cluster?.kube(signal);
      const found = await survey(place, kube);
      await requireKeepable(place, found, !!kube);
      await writeKept(found.set);
      if (kube) await mapConcurrent(await kube.list(VOLUMES), (volume) => retain(kube, volume));
    },
  };
  const rescue: Step = {
    id: 'data.rescue',
    title: `Move the volumes to ${volumeDirectory(site.key)}`,
    timeoutMs: MOVE_WITHIN_MS,
    async apply({ signal, progress }) {
      // Pods kept running after the list was written, and new volumes may have been provisioned for them.
      const { set } = await survey(place, undefined);
      await writeKept(set);
      // If the kubelet started at boot, it would create empty directories at the old paths of the moved volumes.
      if (!nodes) await holdAtBoot(site.receipt, signal);
      for (const move of set.moves) {
        progress(move.from);
        await (nodes
          ? copyOutOfNodes(move, place, nodes, signal)
          : moveDirectory(move.from, join(directoryOf(set), move.to), signal));
      }
      if (set.moves.length > 0) await flushVolumes(site.key, signal);
      await requireKeepable(place, { set, unkeepable: new Map() }, !!cluster);
    },
  };
  return { save, rescue };
}

/**
 * Closes the open transaction on the kept data. It runs after the cluster is deleted, when no pod can write any more.
 */
export function sealStep({ key }: LocalCluster): Step {
  return {
    id: 'data.seal',
    kind: 'record',
    title: 'Record the fingerprints of the kept volumes',
    timeoutMs: MOVE_WITHIN_MS,
    inspect: async () => doneIf(!(await readKept(key))?.transaction),
    async apply({ signal }) {
      const set = await readKept(key);
      await flushVolumes(key, signal);
      if (set) await writeKept({ ...set, fingerprints: await takeFingerprints(set), transaction: undefined });
    },
  };
}

export async function flushVolumes(key: string, signal: AbortSignal): Promise<void> {
  if (await exists(volumeDirectory(key))) await flushFileSystems([volumeDirectory(key)], signal);
}

/** Whether the data of a volume exists. Data inside a node is assumed to exist until it is copied. */
export async function hasVolumeData(
  { nodes, hasVolumesOnHost }: ClusterToDelete,
  set: KeptSet,
  volume: KeptVolume,
): Promise<boolean> {
  return (
    (!!nodes?.exist && hasVolumesOnHost && set.moves.some(({ to }) => isWithin(volume.folder ?? '', to))) ||
    !!(await findVolumeData(set, volume))
  );
}

/** Throws if a volume cannot be kept. It runs while the cluster still exists, so that the user can fix the cause. */
export async function requireKeepable(
  place: ClusterToDelete,
  { set, unkeepable }: Survey,
  apiReachable: boolean,
): Promise<void> {
  const local = set.volumes.filter(({ folder }) => folder !== undefined);
  const seen = await mapConcurrent(local, (each) => hasVolumeData(place, set, each));
  const missing = local.filter((_, index) => !seen[index]);
  const refusal = (message: string, lines: string[], fix: string): SlipwayError =>
    new SlipwayError('volume-not-saved', message, { evidence: lines.join('\n'), fix });
  const copyOut =
    'Copy out what you need, with `kubectl cp` or `minikube cp`, and run the command without --keep-data.';

  if (!place.hasVolumesOnHost && (missing.length > 0 || (!apiReachable && local.length === 0))) {
    const lines = missing[0]
      ? missing.map(describeVolume)
      : ['The cluster is unreachable, so its volumes cannot be listed.'];
    throw refusal("The volumes are stored inside this cluster's virtual machine, and cannot be kept.", lines, copyOut);
  }
  const lines = set.volumes.flatMap((each) => {
    const reason = unkeepable.get(each.volume.metadata.name);
    return reason ? `${describeVolume(each)}: ${reason}` : [];
  });
  if (lines.length > 0) {
    const fix = 'Copy out what you need with `kubectl cp`, delete those PVCs and PVs, and run the same command.';
    throw refusal('Some volumes would be deleted with the nodes, and cannot be kept.', lines, fix);
  }
  // A manually created volume has no directory until a pod has used it.
  const lost = missing.filter(
    ({ volume, claim, folder }) =>
      claim && (volume.metadata.annotations?.[PROVISIONED_BY] || set.moves.some(({ to }) => to === folder)),
  );
  if (lost.length === 0) return;
  throw refusal(
    'Some volumes have no directory on this host, so they cannot be kept.',
    lost.map((each) => `${describeVolume(each)}: ${join(directoryOf(set), each.folder ?? '')}`),
    'Mount their disk, or create those directories if the data is permanently lost. Then run the same command.',
  );
}

/**
 * Manually created volumes are stored inside a node container, which will be deleted. The copy runs as root in that
 * container, so files keep their owners.
 */
async function copyOutOfNodes(
  { from, to, node }: Move,
  place: ClusterToDelete,
  nodes: Nodes,
  signal: AbortSignal,
): Promise<void> {
  const { facts, key, settings, receipt } = place.site;
  const copy = join(volumeDirectory(key), to);

  const remove = (path: string): Promise<void> => removeAsRoot(path, facts, signal, settings.nodeImage);
  const candidates = nodes.running.filter((name) => !node || name === node);
  const states = await Promise.all(candidates.map((name) => nodes.look(name, from)));
  const holders = candidates.filter((_, index) => states[index] === 'files');
  if (holders.length > 1) {
    throw new SlipwayError('volume-not-saved', `${from} has files in each of ${holders.join(' and ')}.`, {
      fix: 'Copy them out with `docker cp`, leave them in one node only, and run the same command.',
    });
  }
  const source = holders[0] ?? candidates[states.indexOf('empty')];
  // If the deletion has started, the node with the files may no longer exist, and the earlier copy is then the only
  // one.
  if ((await exists(copy)) && (!source || (!holders[0] && receipt.isUnfinished(CLUSTER_DELETED)))) return;
  if (candidates.length === 0 && nodes.exist) {
    throw new SlipwayError('volume-not-saved', `${from} is stored inside a node that is not running.`, {
      fix: 'Start the cluster with `slipway install`, then run the same command.',
    });
  }
  if (!source) return makeDirectory(copy);
  await remove(unfinishedCopyOf(copy));
  const script = ['sh', '-c', 'cp -a "$(readlink -f "$1")" "$2"', 'sh'];
  await runtime(facts, ['exec', source, ...script, from, unfinishedCopyOf(join(storageRoot(place), to))], { signal });
  await remove(copy);
  await rename(unfinishedCopyOf(copy), copy);
}
