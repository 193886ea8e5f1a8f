// Keeps the network busy while a new cluster starts. No other step waits for these steps or depends on their success.

import pLimit from 'p-limit';
import { releasesFor } from '../addons/plan.ts';
import { wantedBusybox } from '../agent/supervisor.ts';
import type { ImagePuller } from '../distros/distro.ts';
import { once } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { type Activity, type Plan, parallel, type Step } from '../engine/plan.ts';
import { nameOnNode } from '../host/image-name.ts';
import { fetchChart, openHelm, templateChart } from '../kube/helm/helm.ts';
import { imagesToStart } from '../kube/images.ts';
import type { Target } from '../target/target.ts';

/** Enough to hide each pull's round trips and unpacking, and few enough that the first images arrive early. */
const PULLS_AT_ONCE = 3;
const TIMEOUT_MS = 60 * 60_000;

export interface Prefetch {
  /** It starts once the distribution is downloaded, so that it fills the wait for the container runtime. */
  charts?: Step;
  /** It starts together with the cluster. */
  images?: Plan;
}

/** A bundle contains the charts and the images, even if --no-offline lets pods pull. */
function mayPrefetch({ local, settings }: Target): boolean {
  return local?.state === 'absent' && !settings.offline && !settings.bundle;
}

/** Returns nothing unless this run creates the cluster and may contact registries. */
export function imagePullerFor(target: Target): ImagePuller | undefined {
  const { local } = target;
  return mayPrefetch(target) ? local?.distro.imagePuller?.(local.site) : undefined;
}

/** `addons` names the add-ons that this run installs. */
export function prefetchSteps(target: Target, addons: string[]): Prefetch {
  const { local, cluster, settings } = target;
  if (!local || !mayPrefetch(target)) return {};
  // The size of monitoring changes none of the charts or images.
  const releases = once(async () =>
    releasesFor(settings, cluster.capabilities, 'small').filter(({ name }) => addons.includes(name)),
  );
  const downloadCharts = async (activity: Activity): Promise<void> => {
    const charts = (await releases()).map(({ chart }) => fetchChart(chart, settings, activity));
    await allOrFirstError([openHelm(settings, activity), ...charts]);
  };
  const charts = addons[0]
    ? speculative('component.download', 'Download Helm and the charts', downloadCharts)
    : undefined;
  const puller = imagePullerFor(target);
  if (!puller) return { charts };

  const pull = pullQueue(puller);
  const pullAgent = async (activity: Activity): Promise<void> => {
    const busybox = puller.takesAllImages && wantedBusybox(settings);
    await pull([settings.agentImage, ...(busybox ? [busybox] : [])], activity);
  };
  // Kept data can contain the user's chart values, which are not known until it is reattached.
  const knowsValues = !local.kept || settings.fresh;
  const pullOthers = async (activity: Activity): Promise<void> => {
    const pulls: Promise<void>[] = [];
    const enqueue = async (finding: Promise<string[]> = Promise.resolve([])): Promise<void> => {
      const pulling = finding.then((images) => pull(images, activity));
      pulling.catch((error) => log(`prefetch: ${messageOf(error)}`));
      pulls.push(pulling);
      await Promise.allSettled([finding]);
    };
    await enqueue(puller.systemImages?.(activity));
    // Rendering one chart at a time leaves the CPU to the cluster. Monitoring is first, and has the largest images.
    for (const release of knowsValues ? await releases() : [])
      await enqueue(templateChart(release, settings, activity).then(({ rendered }) => imagesToStart(rendered)));
    await allOrFirstError(pulls);
  };
  const hasOthers = puller.takesAllImages && (!!puller.systemImages || addons.length > 0);
  return {
    charts,
    images: parallel(
      settings.agent && speculative('agent.prefetch', "Pull the agent's image", pullAgent),
      hasOthers && speculative('cluster.prefetch', "Pull the cluster's images", pullOthers),
    ),
  };
}

function speculative(id: string, title: string, apply: Step['apply']): Step {
  return { id, title, apply, bookkeeping: true, optional: true, speculative: true, timeoutMs: TIMEOUT_MS };
}

/** Pulls each image once, in the order of the requests. One failed pull does not prevent the others. */
function pullQueue(puller: ImagePuller): (images: string[], activity: Activity) => Promise<void> {
  const limit = pLimit(PULLS_AT_ONCE);
  const pulls = new Map<string, Promise<void>>();
  const pullOne = async (image: string, activity: Activity): Promise<void> => {
    activity.signal.throwIfAborted();
    activity.progress(`Pulling ${image}`);
    await puller.pull(image, activity);
    log(`prefetch: pulled ${image}`);
  };
  return (images, activity) =>
    allOrFirstError(
      images.map(nameOnNode).map((image) => {
        if (!pulls.has(image)) pulls.set(image, limit(pullOne, image, activity));
        return pulls.get(image);
      }),
    );
}

/** Unlike Promise.all, this leaves no work running when it throws. */
async function allOrFirstError(work: unknown[]): Promise<void> {
  await Promise.allSettled(work);
  await Promise.all(work);
}
