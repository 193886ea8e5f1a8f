import { withTimeout } from '../../engine/async.ts';
import type { Activity } from '../../engine/plan.ts';
import { CLUSTER_STARTED, type LocalCluster } from '../distro.ts';
import { restartK3s } from './node-steps.ts';
import { stopPods } from './pod-processes.ts';
import { serviceState, startService, stopService } from './service.ts';

const START_WITHIN_MS = 4_000;

/** Stops this server, noting that a start is owed, which any later run makes good if this one is killed. */
export async function stopServer(site: LocalCluster, { pods }: { pods: boolean }, activity: Activity): Promise<void> {
  const { signal } = activity;
  await site.receipt.begin(CLUSTER_STARTED);
  activity.progress(pods ? 'Stopping k3s and its pods' : 'Stopping k3s; its pods run on');
  await stopService('server', signal);
  if (pods) await stopPods(site, activity);
}

/** Does `work` with the server stopped. One that was running is started again, whatever happens. */
export async function whileStopped(
  site: LocalCluster,
  what: { pods: boolean },
  activity: Activity,
  work: () => Promise<void>,
): Promise<void> {
  const { active, pid } = await serviceState('server', activity.signal);
  const shouldRun = active || !!pid || site.receipt.isUnfinished(CLUSTER_STARTED);
  try {
    await stopServer(site, what, activity);
    await work();
  } catch (error) {
    if (shouldRun) await startService('server', withTimeout(START_WITHIN_MS));
    throw error;
  }
  // A server that was crashing as it started cannot be waited for.
  if (active) await restartK3s('server', activity);
  else if (shouldRun) await startService('server', activity.signal);
  await site.receipt.finish(CLUSTER_STARTED);
}
