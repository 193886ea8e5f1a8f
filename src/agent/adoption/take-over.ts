import type { Activity } from '../../engine/step.ts';
import { valueAt } from '../../engine/values.ts';
import { removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { type KubeObject, named } from '../../kube/objects.ts';
import { CONFIG_MAPS, DEPLOYMENTS, type Deployment, PODS, REPLICA_SETS, SECRETS } from '../../kube/resources.ts';
import { waitFor } from '../../kube/watch.ts';
import { identityObject } from '../identity.ts';
import { BUILD, digestRunBy, imageOf, isLatest } from '../image.ts';
import { agentPod, podSelection } from '../link.ts';
import { AGENT_STATE } from '../manifests.ts';
import { configOf, flagOf, type PodInputs, variablesOf } from '../pod-inputs.ts';
import { dropReplaced, type Replaced, readReplaced, saveReplaced } from './replaced.ts';

/** Saves someone else's agent and stops it, leaving the names of `ours` free and its identity where ours will look. */
export async function makeWay(
  kube: Kube,
  { deployment, sources = [] }: PodInputs & { deployment: Deployment },
  ours: KubeObject[],
  activity: Activity,
): Promise<void> {
  const namespace = deployment.metadata.namespace ?? '';
  const others = ours.filter(({ kind }) => kind !== DEPLOYMENTS.kind);
  // It goes first and comes back last, so while it is there, all the rest is as its owner left it.
  if (await kube.read(deployment)) {
    const displaced = (await Promise.all(others.map((object) => kube.read(object)))).flatMap((each) => each ?? []);
    const ranAs = digestRunBy(await agentPod(kube, deployment));
    await saveReplaced(kube, {
      deployment: anew(deployment),
      sources: sources.map(anew),
      displaced: displaced.map(anew),
      ranAs,
    });
  }
  await stop(kube, deployment, activity);
  await carryIdentity(kube, { deployment, sources }, namespace);
  // Applying over these would leave the token in their other keys, and in kubectl's copy in an annotation.
  await removeAll(
    kube,
    others.filter(({ kind }) => kind === SECRETS.kind || kind === CONFIG_MAPS.kind),
  );
}

/** Removes Slipway's agent and brings back the one that it replaced, if there is one. */
export async function putBack(
  kube: Kube,
  failed: Deployment,
  ours: KubeObject[],
  activity: Activity,
): Promise<Deployment | undefined> {
  const namespace = failed.metadata.namespace ?? '';
  const replaced = await readReplaced(kube, namespace);
  if (!replaced) return undefined;
  activity.progress('Putting back the agent that was there');
  const failedAs = digestRunBy(await agentPod(kube, failed));
  await stop(kube, failed, activity);
  const copy = isStateElsewhere(replaced) ? [named(CONFIG_MAPS, AGENT_STATE, namespace)] : [];
  await removeAll(kube, [...ours, ...copy]);
  for (const object of replaced.displaced) await kube.create(object);
  const restored = await kube.create(onItsBuild(replaced, failedAs));
  await dropReplaced(kube, replaced);
  return restored as Deployment;
}

/** Where an agent keeps its identity. */
export function stateOf(inputs: PodInputs): KubeObject {
  const { PIPEOPS_STATE_CONFIGMAP_NAME: name = AGENT_STATE, PIPEOPS_STATE_NAMESPACE: namespace } = variablesOf(inputs);
  return named(CONFIG_MAPS, name, namespace ?? inputs.deployment?.metadata.namespace);
}

export function isStateElsewhere(inputs: PodInputs): boolean {
  const { name, namespace } = stateOf(inputs).metadata;
  return name !== AGENT_STATE || namespace !== inputs.deployment?.metadata.namespace;
}

/** Two pods would register under one identity; and a ReplicaSet that lingers would join the next Deployment. */
async function stop(kube: Kube, deployment: Deployment, { progress }: Activity): Promise<void> {
  progress('Waiting for the old agent to stop');
  await removeAll(kube, [deployment]);
  await waitFor(kube, REPLICA_SETS, podSelection(deployment), (sets) => sets.length === 0);
  await waitFor(kube, PODS, podSelection(deployment), (pods) => pods.length === 0);
}

/** An ID that came from the pod's UID is stored like any other, and from now on it stays. */
async function carryIdentity(kube: Kube, inputs: PodInputs, namespace: string): Promise<void> {
  const stored = (await kube.read(stateOf(inputs)))?.data as Record<string, string> | undefined;
  const given =
    flagOf(inputs, 'agent-id') ?? variablesOf(inputs).PIPEOPS_AGENT_ID ?? valueAt(configOf(inputs), 'agent', 'id');
  if (!given && !(stored && isStateElsewhere(inputs))) return;
  await kube.apply(identityObject({ namespace, data: { ...stored, ...(given ? { agent_id: String(given) } : {}) } }));
}

/** If `latest` has moved, that may be just what failed. */
function onItsBuild({ deployment, ranAs }: Replaced, failedAs: string | undefined): Deployment {
  const { image = '', build } = imageOf(deployment);
  const pinned = structuredClone(deployment);
  const template = pinned.spec?.template;
  const container = template?.spec?.containers[0];
  if (!ranAs || !failedAs || failedAs === ranAs || build || !isLatest(image) || !container) return deployment;
  container.image = `${image}@${ranAs}`;
  template.metadata = { ...template.metadata, annotations: { ...template.metadata?.annotations, [BUILD]: ranAs } };
  return pinned;
}

/** The object as it can be created again. */
function anew<T extends KubeObject>({ status: _status, metadata, ...fields }: T): T {
  const { name, namespace, labels, annotations } = metadata;
  return { ...fields, metadata: { name, namespace, labels, annotations } } as T;
}
