import { whileWatching } from '../../engine/async.ts';
import type { Activity } from '../../engine/plan.ts';
import type { Kube } from '../client.ts';
import { JOBS, type KubeObject } from '../objects.ts';
import { jobWatcher } from '../rollout.ts';
import { waitFor } from '../watch.ts';
import type { ReleaseName } from './release.ts';

/**
 * Helm prints nothing while it waits for hook Jobs. This reports what blocks them, and stops Helm if they cannot
 * succeed.
 */
export async function watchingHooks(
  kube: Kube,
  { name, namespace }: ReleaseName,
  activity: Activity,
  work: (signal: AbortSignal) => Promise<unknown>,
): Promise<void> {
  const earlier = new Set((await kube.list(JOBS, { namespace })).map(({ metadata }) => metadata.uid));
  const isItsHook = ({ metadata: { uid, annotations, labels } }: KubeObject): boolean =>
    !earlier.has(uid) && !!annotations?.['helm.sh/hook'] && (labels?.['app.kubernetes.io/instance'] ?? name) === name;
  await whileWatching(activity.signal, work, (signal) => {
    const watching = kube.until(signal);
    const findBlocker = jobWatcher(watching);
    const report = async (jobs: KubeObject[]): Promise<undefined> => {
      for (const job of jobs.filter(isItsHook)) {
        const blocker = await findBlocker(job);
        if (blocker) activity.progress(`Helm is waiting for a hook: ${blocker}`);
      }
    };
    return waitFor(watching, JOBS, { namespace }, report, { recheckMs: 1_000 }).catch((error) => {
      // On a timeout, the last progress text is more useful than the list of Jobs, which may contain no hook Job.
      signal.throwIfAborted();
      throw error;
    });
  });
}
