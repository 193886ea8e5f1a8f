// An agent in a cluster that has to make way: it is removed, or adopted and put back if Slipway's does not register.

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

/** What there is of the agent in a cluster, whether Slipway or the vendor's script, manifest or chart put it there. */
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
  // A takeover or an uninstall that was cut short leaves a release without its Deployment.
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

/** Not those of an agent in another namespace, which goes on needing them. */
async function findClusterRbac(kube: Kube, namespace: string): Promise<KubeObject[]> {
  const [guard, role, binding] = await Promise.all([
    guardInForce(kube),
    kube.get(resources.CLUSTER_ROLES, AGENT),
    kube.get(resources.CLUSTER_ROLE_BINDINGS, AGENT),
  ]);
  const subjects = (binding?.subjects ?? []) as { namespace?: string }[];
  return subjects.every((subject) => subject.namespace === namespace) ? [role ?? [], binding ?? [], guard].flat() : [];
}

/** Takes Slipway's agent out of a cluster, before it moves to another runtime. Its identity and namespace stay, and `spared`. */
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

/** Two pods would register under one identity; and a ReplicaSet that lingers would join the next Deployment. */
export async function stopAgent(kube: Kube, deployment: Deployment, { progress }: Activity): Promise<void> {
  progress('Waiting for the old agent to stop');
  await removeAll(kube, [deployment]);
  await waitFor(kube, resources.REPLICA_SETS, podSelection(deployment), (sets) => sets.length === 0);
  await waitFor(kube, resources.PODS, podSelection(deployment), (pods) => pods.length === 0);
}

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
