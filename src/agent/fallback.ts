import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { applyAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import { decodeSecret, encodeSecret, type KubeObject, named, OURS } from '../kube/objects.ts';
import { DEPLOYMENTS, type Deployment, type Pod, SECRETS } from '../kube/resources.ts';
import { digestRunBy, isLatest } from './image.ts';
import { agentPod } from './link.ts';
import { type AgentSpec, agentObjects } from './manifests.ts';
import { raiseGuard } from './monitoring-guard.ts';
import { awaitRegistration } from './registration.ts';

/** Holds the settings that worked while new ones are on trial. It is in the cluster so that a killed run loses nothing. */
export const AGENT_FALLBACK = 'pipeops-agent-previous';

/** `ranAs` is the digest of the image that worked, which its tag may no longer lead to. */
export type Fallback = AgentSpec & { ranAs?: string };

export async function readFallback(kube: Kube, namespace: string): Promise<Fallback | undefined> {
  const { settings } = decodeSecret(await kube.get(SECRETS, AGENT_FALLBACK, namespace));
  return settings ? (JSON.parse(settings) as Fallback) : undefined;
}

export async function saveFallback(kube: Kube, spec: Fallback): Promise<void> {
  const metadata = { name: AGENT_FALLBACK, namespace: spec.namespace, labels: OURS };
  await kube.apply({ ...SECRETS, metadata, data: encodeSecret({ settings: JSON.stringify(spec) }) });
}

export function dropFallback(kube: Kube, namespace: string): Promise<void> {
  return kube.remove(named(SECRETS, AGENT_FALLBACK, namespace));
}

/** If the pod that failed ran another build of `latest`, that may be just what failed, so the old one is pinned. */
export function specToGoBackTo({ ranAs, ...previous }: Fallback, failed: Pod | undefined): AgentSpec {
  const mayHaveMoved = !!ranAs && isLatest(previous.agentImage) && digestRunBy(failed) !== ranAs;
  return { ...previous, build: mayHaveMoved ? { digest: ranAs, pinned: true } : previous.build };
}

/** Puts back the settings that worked, and returns the failure with a word on how that went. */
export async function fallBack(
  kube: Kube,
  previous: Fallback,
  failed: Deployment,
  failure: SlipwayError,
  activity: Activity,
): Promise<SlipwayError> {
  activity.progress('Putting back the settings that worked');
  const spec = specToGoBackTo(previous, await agentPod(kube, failed));
  await raiseGuard(kube, spec, activity.signal);
  const deployment = deploymentIn(await applyAll(kube, agentObjects(spec)));
  await dropFallback(kube, previous.namespace);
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
