import { dirname } from 'node:path';
import { optionsInForce } from '../distros/k3s/in-force.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { withTimeout } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { isWithin } from '../host/facts/disks.ts';
import { workerVolumes } from '../kept-data/missing.ts';
import { LOCAL_PATH, PROVISIONED_BY, pathOf } from '../kept-data/volumes.ts';
import { VOLUMES, type Volume } from '../kube/objects.ts';
import type { Target } from '../target/target.ts';
import { VOLUME_OPTION, type VolumeSet, volumeRoots, volumesToPack } from './volumes.ts';

const ANSWER_WITHIN_MS = 10_000;

/**
 * Returns a function that lists the volumes that are on this node when it is called. That function adds each PVC whose
 * directory is missing to `lacking`.
 */
export async function nodeVolumes(
  target: Target,
  activity: Activity,
  lacking?: Set<string>,
): Promise<() => Promise<VolumeSet[]>> {
  const { settings, cluster, apiReachable } = target;
  const options = await optionsInForce();
  let live: Volume[] = apiReachable ? await (await cluster.kube(activity.signal)).list(VOLUMES) : [];
  if (installedRole() === 'worker') {
    live = await volumesOfPods(target, activity);
    // Only servers have this option, so a worker derives the directory from the volumes that its pods use.
    const usual = volumeRoots(settings.dataDir, options);
    const elsewhere = live
      .filter(({ metadata }) => metadata.annotations?.[PROVISIONED_BY] === LOCAL_PATH)
      .map(pathOf)
      .find((path) => path && !usual.some((root) => isWithin(path, root)));
    if (elsewhere) options.set(VOLUME_OPTION, [dirname(elsewhere)]);
  }
  return () =>
    volumesToPack(settings, options, live, (text, claim) => {
      if (claim) lacking?.add(claim);
      activity.warn('backup.volumes', text);
    });
}

async function volumesOfPods({ settings }: Target, { signal, warn }: Activity): Promise<Volume[]> {
  try {
    return await workerVolumes(settings, { hasJustJoined: false }).list(withTimeout(ANSWER_WITHIN_MS, signal));
  } catch (error) {
    signal.throwIfAborted();
    const text = `No server is reachable, so the backup does not include volumes under a custom ${VOLUME_OPTION}: ${messageOf(error)}`;
    warn('backup.volumes', text);
    return [];
  }
}
