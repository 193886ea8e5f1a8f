// The transaction of --keep-data: the list and Retain, the bytes out of harm's way, and once the cluster has gone their fingerprints.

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
import { directoryOf, findBytes, type KeptSet, readKept, writeKept } from './kept-store.ts';
import { type Doomed, storageRoot } from './placement.ts';
import { type Survey, survey } from './survey.ts';
import { describeVolume, PROVISIONED_BY, retain } from './volumes.ts';

const MOVE_WITHIN_MS = 6 * 3_600_000;

export function keepSteps(place: Doomed, cluster: Cluster | undefined): { save: Step; rescue: Step } {
  const { site, nodes } = place;
  const save: Step = {
    id: 'data.save',
    title: "Save the volumes' claims and the agent's identity",
    // With no API to ask, the next step adds what the disk has to what an interrupted run has saved.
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
    title: `Gather the volumes in ${volumeDirectory(site.key)}`,
    timeoutMs: MOVE_WITHIN_MS,
    async apply({ signal, progress }) {
      // Pods ran on after the list was written, and may have been given new volumes.
      const { set } = await survey(place, undefined);
      await writeKept(set);
      // A kubelet that started at boot would make empty directories in place of those that have moved.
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

/** Closes the transaction that is open on the data of a cluster which has gone, so that no pod writes any more. */
export function sealStep({ key }: LocalCluster): Step {
  return {
    id: 'data.seal',
    title: "Take the kept volumes' fingerprints",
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

/** Whether a volume that is to be kept has any bytes. Those inside a node are not looked for until they are copied. */
export async function hasBytes(
  { nodes, hasVolumesOnHost }: Doomed,
  set: KeptSet,
  volume: KeptVolume,
): Promise<boolean> {
  return (
    (!!nodes?.exist && hasVolumesOnHost && set.moves.some(({ to }) => isWithin(volume.folder ?? '', to))) ||
    !!(await findBytes(set, volume))
  );
}

/** Refuses while the cluster is still there to be asked again. */
export async function requireKeepable(
  place: Doomed,
  { set, unkeepable }: Survey,
  apiReachable: boolean,
): Promise<void> {
  const local = set.volumes.filter(({ folder }) => folder !== undefined);
  const seen = await mapConcurrent(local, (each) => hasBytes(place, set, each));
  const missing = local.filter((_, index) => !seen[index]);
  const refusal = (message: string, lines: string[], fix: string): SlipwayError =>
    new SlipwayError('volume-not-saved', message, { evidence: lines.join('\n'), fix });
  const copyOut =
    'Copy out what you need, with `kubectl cp` or `minikube cp`, and run the command without --keep-data.';

  if (!place.hasVolumesOnHost && (missing.length > 0 || (!apiReachable && local.length === 0))) {
    const lines = missing[0]
      ? missing.map(describeVolume)
      : ['The cluster does not answer, so its volumes cannot be listed.'];
    throw refusal("Volumes lie inside this cluster's virtual machine, and cannot be kept.", lines, copyOut);
  }
  const lines = set.volumes.flatMap((each) => {
    const reason = unkeepable.get(each.volume.metadata.name);
    return reason ? `${describeVolume(each)}: ${reason}` : [];
  });
  if (lines.length > 0) {
    const fix = 'Copy out what you need with `kubectl cp`, delete those claims and volumes, and run the same command.';
    throw refusal('Some volumes would go with the nodes, and cannot be kept.', lines, fix);
  }
  // A volume that was made by hand has no directory until a pod has used it.
  const lost = missing.filter(
    ({ volume, claim, folder }) =>
      claim && (volume.metadata.annotations?.[PROVISIONED_BY] || set.moves.some(({ to }) => to === folder)),
  );
  if (lost.length === 0) return;
  throw refusal(
    'Some volumes have no directory on this host, so they cannot be kept.',
    lost.map((each) => `${describeVolume(each)}: ${join(directoryOf(set), each.folder ?? '')}`),
    'Mount their disk, or make those directories if the data is gone for good, and run the same command.',
  );
}

/** Volumes that were made by hand lie inside a node container, which goes whole. Root copies there, so files keep their owners. */
async function copyOutOfNodes(
  { from, to, node }: Move,
  place: Doomed,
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
  // Once the deletion has begun, the node that had the files may be gone, and the copy is all that there is.
  if ((await exists(copy)) && (!source || (!holders[0] && receipt.isUnfinished(CLUSTER_DELETED)))) return;
  if (candidates.length === 0 && nodes.exist) {
    throw new SlipwayError('volume-not-saved', `${from} lies inside a node that is not running.`, {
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
