import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import type { Kube } from '../kube/client.ts';
import { condition } from '../kube/objects.ts';
import { troubleOf, troubleWatcher } from '../kube/pod-trouble.ts';
import { type Deployment, PODS, type Pod } from '../kube/resources.ts';
import { waitFor } from '../kube/watch.ts';
import { agentPod, currentPod, isSupervised, linkOfPod, patience, podSelection } from './link.ts';

const RECHECK_MS = 150;
/** Longer than the pause between the Deployment's attempts, so that a refusal which passes is not reported. */
const POD_REFUSAL_PATIENCE_MS = 5_000;

/** Returns once the pod with the Deployment's present settings has registered, and throws as soon as it cannot. */
export async function awaitRegistration(kube: Kube, deployment: Deployment, { progress }: Activity): Promise<void> {
  const troubleWith = troubleWatcher(kube);
  const started = Date.now();
  const replaced = new Set<string | undefined>();
  const isLasting = patience();
  let redialled = false;
  const replace = async (pod: Pod): Promise<false> => {
    progress('Restarting the agent, which never dials twice');
    replaced.add(pod.metadata.uid);
    await kube.remove(pod);
    return false;
  };

  const decide = async (pods: Pod[]): Promise<boolean> => {
    const pod = currentPod(
      deployment,
      pods.filter(({ metadata }) => !replaced.has(metadata.uid)),
    );
    if (!pod) {
      if (Date.now() - started > POD_REFUSAL_PATIENCE_MS) await throwIfPodRefused(kube, deployment);
      progress(pods.length > 0 ? 'The old pod is stopping' : 'The pod is being created');
      return false;
    }
    const link = await linkOfPod(kube, pod);
    if (link.state === 'registered') return true;
    if (link.state === 'pending') {
      progress((await troubleWith(pod)) ?? link.detail);
      return false;
    }
    if (isSupervised(pod)) {
      if (isLasting(link)) throw link.error;
      progress(link.error.message);
      return false;
    }
    if (!link.error.code.endsWith('-unreachable') || redialled) throw link.error;
    redialled = true;
    return replace(pod);
  };
  await waitFor(kube, PODS, podSelection(deployment), decide, { recheckMs: RECHECK_MS });
}

/** A pod that failed in an earlier run says nothing of now: the token, the network or the registry may be mended. */
export async function replaceFailedPod(
  kube: Kube,
  deployment: Deployment,
  prepare: () => Promise<void>,
): Promise<void> {
  const pod = await agentPod(kube, deployment);
  if (!pod || !(troubleOf(pod) || (await linkOfPod(kube, pod)).state === 'failed')) return;
  await prepare();
  await kube.remove(pod);
}

async function throwIfPodRefused(kube: Kube, deployment: Deployment): Promise<void> {
  const failure = condition(await kube.read(deployment), 'ReplicaFailure');
  if (failure?.status !== 'True') return;
  throw new SlipwayError('pod-refused', "The cluster does not allow the agent's pod.", {
    evidence: failure.message,
    fix: 'Mend the quota or policy that it names, then run the same command.',
  });
}
