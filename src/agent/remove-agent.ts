import { SlipwayError } from '../engine/errors.ts';
import type { StepContext } from '../engine/step.ts';
import { removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { listReleases, recordOf } from '../kube/helm/release.ts';
import { describe, type KubeObject, named, releaseOwning } from '../kube/objects.ts';
import * as resources from '../kube/resources.ts';
import { PODS } from '../kube/resources.ts';
import { waitFor } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import { identityMaps, MADE_BY_AGENT } from './identity.ts';
import { AGENT, AGENT_CONFIG, AGENT_STATE_SECRET } from './manifests.ts';
import { guardInForce } from './monitoring-guard.ts';
import { PROBE_POD } from './node-images.ts';
import { podSelection } from './registration.ts';
import { PREVIOUS, REPLACED } from './snapshots.ts';
import { SUPERVISOR } from './supervisor.ts';

const MONITORING_PROXY = `${AGENT}-monitoring-proxy`;

/** What there is of the agent in a cluster, whether Slipway or the vendor's script, manifest or chart put it there. */
export interface AgentParts {
  deployments: resources.Deployment[];
  /** The Helm release that owns it, if one does. */
  release?: string;
  /** Its rights, its configuration and its tokens. */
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
  const [all, identity, ownSecrets, rights, ...found] = await Promise.all([
    kube.list(resources.DEPLOYMENTS, { namespace }),
    identityMaps(kube, namespace),
    kube.list(resources.SECRETS, { namespace, labels: MADE_BY_AGENT }),
    clusterRights(kube, namespace),
    ...byName.map((object) => kube.read(object)),
  ]);
  const deployments = all.filter(
    ({ metadata, spec }) => metadata.name === AGENT || spec?.selector.matchLabels?.['app.kubernetes.io/name'] === AGENT,
  );
  const others = [...found.flatMap((object) => object ?? []), ...ownSecrets, ...rights];
  return {
    deployments,
    release: deployments.map(releaseOwning).find(Boolean) ?? (await chartRelease(kube, namespace)),
    others: [...new Map(others.map((object) => [object.metadata.uid, object])).values()],
    identity,
  };
}

/** A takeover or an uninstall that was cut short leaves a release without its Deployment. */
async function chartRelease(kube: Kube, namespace: string): Promise<string | undefined> {
  return (await listReleases(kube, namespace)).find((release) => recordOf(release).chart.metadata.name === AGENT)?.name;
}

/** Not those of an agent in another namespace, which goes on needing them. */
async function clusterRights(kube: Kube, namespace: string): Promise<KubeObject[]> {
  const [guard, role, binding] = await Promise.all([
    guardInForce(kube),
    kube.get(resources.CLUSTER_ROLES, AGENT),
    kube.get(resources.CLUSTER_ROLE_BINDINGS, AGENT),
  ]);
  const subjects = (binding?.subjects ?? []) as { namespace?: string }[];
  return subjects.every((subject) => subject.namespace === namespace) ? [role ?? [], binding ?? [], guard].flat() : [];
}

/** Takes Slipway's agent out of a cluster, to make way for another form. Its identity and namespace stay, and `spared`. */
export async function removeFromCluster(
  cluster: Cluster,
  settings: Settings,
  context: StepContext,
  spared?: string,
): Promise<void> {
  const { removeReleaseStep } = await import('../kube/helm/remove.ts');
  const kube = await cluster.kube(context.signal);
  const { deployments, others } = await findAgentParts(kube, settings);
  const name = { name: AGENT, namespace: settings.namespace };
  const release = removeReleaseStep(name, { id: AGENT, title: AGENT }, cluster, settings);
  if ((await release.inspect(context)) === 'needed') await release.apply(context);
  await removeAll(kube, deployments);
  context.progress('Waiting for the old agent to stop');
  for (const deployment of deployments) await waitFor(kube, PODS, podSelection(deployment), (pods) => !pods[0]);
  await removeAll(
    kube,
    others.filter(({ metadata }) => metadata.name !== spared),
  );
}

export function foreignAgent(deployment: KubeObject): SlipwayError {
  return new SlipwayError('agent-not-ours', `${describe(deployment)} is an agent that Slipway did not install.`, {
    fix: 'Take it over with `slipway install --agent-via manifest`, or remove it with `slipway uninstall`. Then run the same command.',
  });
}

/** The failure, with a word on how putting back the earlier agent went. */
export async function withOutcome(failure: SlipwayError, putBack: () => Promise<void>): Promise<SlipwayError> {
  const outcome = await putBack().then(
    () => 'The token and settings that worked before were put back, and the agent has registered again.',
    () => 'The agent has not registered with the settings that worked before, either.',
  );
  const { code, message, evidence, fix } = failure;
  return new SlipwayError(code, `${message} ${outcome}`, { evidence, fix });
}
