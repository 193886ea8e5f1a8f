import { SlipwayError } from '../engine/errors.ts';
import type { Activity, StepContext } from '../engine/plan.ts';
import { readAll, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { findRelease, listReleases, recordOf } from '../kube/helm/release.ts';
import * as resources from '../kube/objects.ts';
import { type Deployment, describe, isOurs, type KubeObject, named, releaseOwning } from '../kube/objects.ts';
import { waitFor } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import { identityMaps, MADE_BY_AGENT } from './identity.ts';
import { AGENT, AGENT_CONFIG, AGENT_STATE_SECRET, isOurChart } from './manifests.ts';
import { guardInForce } from './monitoring-guard.ts';
import { PROBE_POD } from './node-images.ts';
import { podSelection } from './registration.ts';
import { PREVIOUS, REPLACED } from './snapshots.ts';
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
  const { uninstallRelease } = await import('../kube/helm/steps.ts');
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
