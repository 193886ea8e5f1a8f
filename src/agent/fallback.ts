import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { isLatest } from '../host/image-name.ts';
import { applyAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { KubeObject } from '../kube/objects.ts';
import { DEPLOYMENTS, type Deployment, type Pod } from '../kube/resources.ts';
import { digestRunBy } from './image.ts';
import { type AgentSpec, agentObjects } from './manifests.ts';
import { raiseGuard } from './monitoring-guard.ts';
import { awaitRegistration, findAgentPod } from './registration.ts';
import { PREVIOUS, type PreviousSettings } from './snapshots.ts';

/** If the pod that failed ran another build of `latest`, that may be just what failed, so the old one is pinned. */
export function specToGoBackTo({ ranAs, ...previous }: PreviousSettings, failed: Pod | undefined): AgentSpec {
  const mayHaveMoved = !!ranAs && isLatest(previous.agentImage) && digestRunBy(failed) !== ranAs;
  return { ...previous, build: mayHaveMoved ? { digest: ranAs, pinned: true } : previous.build };
}

/** Puts back the settings that worked, and returns the failure with a word on how that went. */
export async function fallBack(
  kube: Kube,
  previous: PreviousSettings,
  failed: Deployment,
  failure: SlipwayError,
  activity: Activity,
): Promise<SlipwayError> {
  activity.progress('Putting back the settings that worked');
  const spec = specToGoBackTo(previous, await findAgentPod(kube, failed));
  await raiseGuard(kube, spec, activity.signal);
  const deployment = deploymentIn(await applyAll(kube, agentObjects(spec)));
  await PREVIOUS.drop(kube, previous.namespace);
  const outcome = await awaitRegistration(kube, deployment, activity).then(
    () => 'and the agent has registered again',
    () => 'but the agent has not registered with them either',
  );
  const { code, message, evidence, fix } = failure;
  return new SlipwayError(code, `${message} The token and settings that worked before were put back, ${outcome}.`, {
    evidence,
    fix,
  });
}

export function deploymentIn(objects: KubeObject[]): Deployment {
  return objects.find(({ kind }) => kind === DEPLOYMENTS.kind) as Deployment;
}
