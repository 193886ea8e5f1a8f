import { type Finding, warn } from '../engine/findings.ts';
import type { Activity } from '../engine/plan.ts';
import { valueAt } from '../engine/values.ts';
import { isLatest } from '../host/image-name.ts';
import { mapConcurrent, readAll, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import { findRelease, manifestOf } from '../kube/helm/release.ts';
import * as resources from '../kube/objects.ts';
import {
  type Deployment,
  describe,
  HELM_NAMESPACE,
  HELM_RELEASE,
  isOurs,
  type KubeObject,
  MANAGED_BY,
  named,
  releaseOwning,
} from '../kube/objects.ts';
import { identityObject } from './identity.ts';
import { configOf, flagOf, type PodInputs, variablesOf } from './live.ts';
import { AGENT, AGENT_STATE, BUILD, imageOf, isForeign } from './manifests.ts';
import { digestRunBy } from './node-images.ts';
import { findAgentPod } from './registration.ts';
import { stopAgent } from './remove-agent.ts';
import { REPLACED, type Replaced } from './snapshots.ts';

/** In the cluster's receipt, so that an uninstall knows whose the namespaces and the auto-installed releases are. */
export const ADOPTED = { kind: 'vendor-install', id: 'app', scope: 'app' } as const;

export function adoptionFinding(deployment: Deployment): Finding {
  const release = releaseOwning(deployment);
  const byHand = deployment.spec?.selector.matchLabels?.app ? "PipeOps' script" : "PipeOps' manifest";
  return warn(
    'agent.adopt',
    `${describe(deployment)}, from ${release ? `the Helm release ${release}` : byHand}, is taken over with its identity and settings. ` +
      `It is put back if the new agent does not register${release ? '; otherwise Helm forgets the release' : ''}.`,
  );
}

/** Saves an agent and stops it, leaving the names of `ours` free and its identity where ours will look. */
export async function stopAndSave(
  kube: Kube,
  { deployment, sources = [] }: PodInputs & { deployment: Deployment },
  ours: KubeObject[],
  activity: Activity,
): Promise<void> {
  const namespace = deployment.metadata.namespace ?? '';
  const others = ours.filter(({ kind }) => kind !== resources.DEPLOYMENTS.kind);
  // It goes first and comes back last, so while it is there, all the rest is as its owner left it.
  if (await kube.read(deployment)) {
    const displaced = await readAll(kube, others);
    const ranAs = digestRunBy(await findAgentPod(kube, deployment));
    await REPLACED.save(kube, namespace, {
      deployment: anew(deployment),
      sources: sources.map(anew),
      displaced: displaced.map(anew),
      ranAs,
    });
  }
  await stopAgent(kube, deployment, activity);
  await carryIdentity(kube, { deployment, sources }, namespace);
  // Applying over these would leave the token in their other keys, and in kubectl's copy in an annotation.
  await removeAll(
    kube,
    others.filter(({ kind }) => kind === resources.SECRETS.kind || kind === resources.CONFIG_MAPS.kind),
  );
}

/** Someone else's agent, while Slipway's has yet to register in its place. */
export async function readAdopted(kube: Kube, namespace: string): Promise<Replaced | undefined> {
  const replaced = await REPLACED.read(kube, namespace);
  return replaced && isForeign(replaced.deployment) ? replaced : undefined;
}

/** Slipway's objects must be gone. `failedAs` is the digest of the image that its agent ran. */
export async function restoreAdopted(kube: Kube, adopted: Replaced, failedAs: string | undefined): Promise<void> {
  const copy = named(resources.CONFIG_MAPS, AGENT_STATE, adopted.deployment.metadata.namespace);
  if (isStateElsewhere(adopted)) await removeAll(kube, [copy]);
  for (const object of [...adopted.displaced, onItsBuild(adopted, failedAs)]) await kube.create(object);
}

/** Where an agent keeps its identity. */
function stateOf(inputs: PodInputs): KubeObject {
  const { PIPEOPS_STATE_CONFIGMAP_NAME: name = AGENT_STATE, PIPEOPS_STATE_NAMESPACE: namespace } = variablesOf(inputs);
  return named(resources.CONFIG_MAPS, name, namespace ?? inputs.deployment?.metadata.namespace);
}

function isStateElsewhere(inputs: PodInputs): boolean {
  const { name, namespace } = stateOf(inputs).metadata;
  return name !== AGENT_STATE || namespace !== inputs.deployment?.metadata.namespace;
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

/** Of a release, these served only its agent. Namespaces, gateways and the like stay, and are nobody's release's. */
const AGENTS_OWN = [
  resources.SERVICE_ACCOUNTS,
  resources.SECRETS,
  resources.CONFIG_MAPS,
  resources.ROLES,
  resources.ROLE_BINDINGS,
  resources.CLUSTER_ROLES,
  resources.CLUSTER_ROLE_BINDINGS,
].map(({ kind }) => kind);

/** Ends a takeover: removes what only the replaced agent used, with every copy of its token. */
export async function retireReplaced(kube: Kube, namespace: string): Promise<void> {
  const replaced = await readAdopted(kube, namespace);
  if (!replaced) return REPLACED.drop(kube, namespace);
  const release = releaseOwning(replaced.deployment);
  if (release) await forgetRelease(kube, release, namespace);

  const sources = await readAll(kube, replaced.sources);
  const vendors = sources.filter((each) => !isOurs(each) && each.metadata.labels?.['app.kubernetes.io/name'] === AGENT);
  await removeAll(kube, [...vendors, ...(isStateElsewhere(replaced) ? [stateOf(replaced)] : [])]);
  await REPLACED.drop(kube, namespace);
}

/** Not by `helm uninstall`, which would delete the namespace, and the identity and the new agent with it. */
async function forgetRelease(kube: Kube, name: string, namespace: string): Promise<void> {
  const release = await findRelease(kube, { name, namespace });
  const owned = (await readAll(kube, release ? manifestOf(release) : [])).filter(
    (each) => releaseOwning(each) === name,
  );
  const doomed = owned.filter((each) => !isOurs(each) && (AGENTS_OWN.includes(each.kind) || leadsToAgent(each)));
  await removeAll(kube, doomed);
  await mapConcurrent(
    owned.filter((each) => !doomed.includes(each)),
    (object) =>
      kube.patch(object, {
        metadata: {
          annotations: { [HELM_RELEASE]: null, [HELM_NAMESPACE]: null },
          labels: { 'helm.sh/chart': null, ...(!isOurs(object) && { [MANAGED_BY]: null }) },
        },
      }),
  );
  await removeAll(kube, await kube.list(resources.SECRETS, { namespace, labels: `owner=helm,name=${name}` }));
}

function leadsToAgent(object: KubeObject): boolean {
  return (
    object.kind === resources.SERVICES.kind &&
    (object as resources.Service).spec?.selector?.['app.kubernetes.io/name'] === AGENT
  );
}
