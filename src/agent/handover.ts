// Replaces an agent in a cluster. The agent is removed, or it is adopted and then restored if Slipway's agent does not
// register.

import { SlipwayError } from '../engine/errors.ts';
import { type Finding, warn } from '../engine/findings.ts';
import type { Activity, StepContext } from '../engine/plan.ts';
import { valueAt } from '../engine/values.ts';
import { isLatest } from '../host/image-name.ts';
import { mapConcurrent, readAll, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { findRelease, listReleases, manifestOf, recordOf } from '../kube/helm/release.ts';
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
import { podSelection } from '../kube/rollout.ts';
import { waitFor } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import { identityMaps, identityObject, MADE_BY_AGENT } from './identity.ts';
import { configOf, flagOf, type PodInputs, PREVIOUS, REPLACED, type Replaced, variablesOf } from './live.ts';
import {
  AGENT,
  AGENT_CONFIG,
  AGENT_STATE,
  AGENT_STATE_SECRET,
  BUILD,
  imageOf,
  isForeign,
  isOurChart,
} from './manifests.ts';
import { guardInForce } from './monitoring-guard.ts';
import { digestRunBy, PROBE_POD } from './node-images.ts';
import { findAgentPod } from './registration.ts';
import { SUPERVISOR } from './supervisor.ts';

const MONITORING_PROXY = `${AGENT}-monitoring-proxy`;

/** The agent's objects in a cluster, whether Slipway or the vendor's script, manifest or chart created them. */
export interface AgentParts {
  deployments: Deployment[];
  /** The Helm release that owns it, if one does. */
  release?: string;
  /** Its RBAC, its configuration and its tokens. */
  others: KubeObject[];
  identity: KubeObject[];
}

export async function findAgentParts(kube: Kube, { namespace, monitoringNamespace }: Settings): Promise<AgentParts> {
  const byName = [
    named(resources.SERVICE_ACCOUNTS, AGENT, namespace),
    named(resources.SECRETS, AGENT_CONFIG, namespace),
    named(resources.SECRETS, PREVIOUS.name, namespace),
    named(resources.SECRETS, REPLACED.name, namespace),
    named(resources.PODS, PROBE_POD, namespace),
    named(resources.SECRETS, AGENT_STATE_SECRET, namespace),
    named(resources.CONFIG_MAPS, AGENT_CONFIG, namespace),
    named(resources.CONFIG_MAPS, SUPERVISOR, namespace),
    named(resources.SERVICES, AGENT, namespace),
    named(resources.ROLES, MONITORING_PROXY, monitoringNamespace),
    named(resources.ROLE_BINDINGS, MONITORING_PROXY, monitoringNamespace),
  ];
  const [all, identity, ...found] = await Promise.all([
    kube.list(resources.DEPLOYMENTS, { namespace }),
    identityMaps(kube, namespace),
    readAll(kube, byName),
    kube.list(resources.SECRETS, { namespace, labels: MADE_BY_AGENT }),
    findClusterRbac(kube, namespace),
  ]);
  const deployments = all.filter(
    ({ metadata, spec }) => metadata.name === AGENT || spec?.selector.matchLabels?.['app.kubernetes.io/name'] === AGENT,
  );
  // An interrupted takeover or uninstall leaves a release without its Deployment.
  const release =
    deployments.map(releaseOwning).find(Boolean) ??
    (await listReleases(kube, namespace)).find((each) => recordOf(each).chart.metadata.name === AGENT)?.name;
  return {
    deployments,
    release,
    others: [...new Map(found.flat().map((object) => [object.metadata.uid, object])).values()],
    identity,
  };
}

/** Returns nothing if the RBAC objects are bound to an agent in another namespace, which still needs them. */
async function findClusterRbac(kube: Kube, namespace: string): Promise<KubeObject[]> {
  const [guard, role, binding] = await Promise.all([
    guardInForce(kube),
    kube.get(resources.CLUSTER_ROLES, AGENT),
    kube.get(resources.CLUSTER_ROLE_BINDINGS, AGENT),
  ]);
  const subjects = (binding?.subjects ?? []) as { namespace?: string }[];
  return subjects.every((subject) => subject.namespace === namespace) ? [role ?? [], binding ?? [], guard].flat() : [];
}

/**
 * Removes Slipway's agent from a cluster before it moves to another runtime. Its identity, its namespace and the
 * objects named in `spared` are kept.
 */
export async function removeFromCluster(
  cluster: Cluster,
  settings: Settings,
  context: StepContext,
  spared: string[] = [],
): Promise<void> {
  const { uninstallRelease } = await import('../kube/helm/remove.ts');
  const kube = await cluster.kube(context.signal);
  const { deployments, others } = await findAgentParts(kube, settings);
  const name = { name: AGENT, namespace: settings.namespace };
  if ((await findRelease(kube, name))?.scope) await uninstallRelease(name, cluster, settings, context);
  for (const deployment of deployments) await stopAgent(kube, deployment, context);
  await removeAll(
    kube,
    others.filter(({ metadata }) => !spared.includes(metadata.name)),
  );
}

export function refuseForeignAgents(deployments: Deployment[]): void {
  const foreign = deployments.find((each) => !isOurs(each) && !isOurChart(each));
  if (!foreign) return;
  throw new SlipwayError('agent-not-ours', `${describe(foreign)} is an agent that Slipway did not install.`, {
    fix: 'Take it over with `slipway install --agent-via manifest`, or remove it with `slipway uninstall`. Then run the same command.',
  });
}

/**
 * Waits for pods and ReplicaSets to be deleted: two pods would register with one identity, and the next Deployment
 * would adopt a remaining ReplicaSet.
 */
export async function stopAgent(kube: Kube, deployment: Deployment, { progress }: Activity): Promise<void> {
  progress('Waiting for the old agent to stop');
  await removeAll(kube, [deployment]);
  await waitFor(kube, resources.REPLICA_SETS, podSelection(deployment), (sets) => sets.length === 0);
  await waitFor(kube, resources.PODS, podSelection(deployment), (pods) => pods.length === 0);
}

/**
 * Recorded in the cluster's receipt, so that an uninstall knows who created the namespaces and auto-installed releases.
 */
export const ADOPTED = { kind: 'vendor-install', id: 'app', scope: 'app' } as const;

export function adoptionFinding(deployment: Deployment): Finding {
  const release = releaseOwning(deployment);
  const byHand = deployment.spec?.selector.matchLabels?.app ? "PipeOps' script" : "PipeOps' manifest";
  return warn(
    'agent.adopt',
    `Slipway will replace the agent from ${release ? `the Helm release ${release}` : byHand} (${describe(deployment)}), and keep its cluster ID and settings. ` +
      `The old agent is restored if the new one does not register${release ? '; otherwise the release is removed from Helm' : ''}.`,
  );
}

/**
 * Saves an agent and stops it. This frees the names of `ours`, and copies the identity to where Slipway's agent reads
 * it.
 */
export async function stopAndSave(
  kube: Kube,
  { deployment, sources = [] }: PodInputs & { deployment: Deployment },
  ours: KubeObject[],
  activity: Activity,
): Promise<void> {
  const namespace = deployment.metadata.namespace ?? '';
  const others = ours.filter(({ kind }) => kind !== resources.DEPLOYMENTS.kind);
  // The Deployment is deleted first and restored last, so while it exists, the other objects are still unchanged.
  if (await kube.read(deployment)) {
    const displaced = await readAll(kube, others);
    const ranAs = digestRunBy(await findAgentPod(kube, deployment));
    await REPLACED.save(kube, namespace, {
      deployment: withoutServerFields(deployment),
      sources: sources.map(withoutServerFields),
      displaced: displaced.map(withoutServerFields),
      ranAs,
    });
  }
  await stopAgent(kube, deployment, activity);
  await carryIdentity(kube, { deployment, sources }, namespace);
  // Applying over these objects would leave the token in their other keys and in kubectl's last-applied annotation.
  await removeAll(
    kube,
    others.filter(({ kind }) => kind === resources.SECRETS.kind || kind === resources.CONFIG_MAPS.kind),
  );
}

/** Returns the saved copy of an adopted agent, which exists until Slipway's agent has registered. */
export async function readAdopted(kube: Kube, namespace: string): Promise<Replaced | undefined> {
  const replaced = await REPLACED.read(kube, namespace);
  return replaced && isForeign(replaced.deployment) ? replaced : undefined;
}

/** Slipway's objects must be deleted first. `failedAs` is the digest of the image that Slipway's agent ran. */
export async function restoreAdopted(kube: Kube, adopted: Replaced, failedAs: string | undefined): Promise<void> {
  const copy = named(resources.CONFIG_MAPS, AGENT_STATE, adopted.deployment.metadata.namespace);
  if (isStateElsewhere(adopted)) await removeAll(kube, [copy]);
  for (const object of [...adopted.displaced, pinToPreviousBuild(adopted, failedAs)]) await kube.create(object);
}

/** The ConfigMap in which an agent stores its identity. */
function stateOf(inputs: PodInputs): KubeObject {
  const { PIPEOPS_STATE_CONFIGMAP_NAME: name = AGENT_STATE, PIPEOPS_STATE_NAMESPACE: namespace } = variablesOf(inputs);
  return named(resources.CONFIG_MAPS, name, namespace ?? inputs.deployment?.metadata.namespace);
}

function isStateElsewhere(inputs: PodInputs): boolean {
  const { name, namespace } = stateOf(inputs).metadata;
  return name !== AGENT_STATE || namespace !== inputs.deployment?.metadata.namespace;
}

/** An ID that was derived from the pod's UID is stored like any other ID, and does not change after that. */
async function carryIdentity(kube: Kube, inputs: PodInputs, namespace: string): Promise<void> {
  const stored = (await kube.read(stateOf(inputs)))?.data as Record<string, string> | undefined;
  const given =
    flagOf(inputs, 'agent-id') ?? variablesOf(inputs).PIPEOPS_AGENT_ID ?? valueAt(configOf(inputs), 'agent', 'id');
  if (!given && !(stored && isStateElsewhere(inputs))) return;
  await kube.apply(identityObject({ namespace, data: { ...stored, ...(given ? { agent_id: String(given) } : {}) } }));
}

/** If `latest` now points to another build, that build may be what failed, so the previous digest is pinned. */
function pinToPreviousBuild({ deployment, ranAs }: Replaced, failedAs: string | undefined): Deployment {
  const { image = '', build } = imageOf(deployment);
  const pinned = structuredClone(deployment);
  const template = pinned.spec?.template;
  const container = template?.spec?.containers[0];
  if (!ranAs || !failedAs || failedAs === ranAs || build || !isLatest(image) || !container) return deployment;
  container.image = `${image}@${ranAs}`;
  template.metadata = { ...template.metadata, annotations: { ...template.metadata?.annotations, [BUILD]: ranAs } };
  return pinned;
}

/** Strips the fields that the API server sets, so that the object can be created again. */
function withoutServerFields<T extends KubeObject>({ status: _status, metadata, ...fields }: T): T {
  const { name, namespace, labels, annotations } = metadata;
  return { ...fields, metadata: { name, namespace, labels, annotations } } as T;
}

/**
 * In a release, only the agent uses these kinds. Other objects, such as namespaces and gateways, are detached and kept.
 */
const AGENTS_OWN = [
  resources.SERVICE_ACCOUNTS,
  resources.SECRETS,
  resources.CONFIG_MAPS,
  resources.ROLES,
  resources.ROLE_BINDINGS,
  resources.CLUSTER_ROLES,
  resources.CLUSTER_ROLE_BINDINGS,
].map(({ kind }) => kind);

/** Completes a takeover: removes the objects that only the replaced agent used, and every copy of its token. */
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

/** This avoids `helm uninstall`, which would delete the namespace, including the identity and the new agent. */
async function forgetRelease(kube: Kube, name: string, namespace: string): Promise<void> {
  const release = await findRelease(kube, { name, namespace });
  const owned = (await readAll(kube, release ? manifestOf(release) : [])).filter(
    (each) => releaseOwning(each) === name,
  );
  const toDelete = owned.filter((each) => !isOurs(each) && (AGENTS_OWN.includes(each.kind) || isAgentService(each)));
  await removeAll(kube, toDelete);
  await mapConcurrent(
    owned.filter((each) => !toDelete.includes(each)),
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

function isAgentService(object: KubeObject): boolean {
  return (
    object.kind === resources.SERVICES.kind &&
    (object as resources.Service).spec?.selector?.['app.kubernetes.io/name'] === AGENT
  );
}
