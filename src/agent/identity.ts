import type { StepContext } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { CONFIG_MAPS, type ConfigMap, type Deployment, type KubeObject, MANAGED_BY } from '../kube/objects.ts';
import { AGENT, AGENT_STATE, revisionOf } from './manifests.ts';

/** The label that the agent puts on its own state. */
export const MADE_BY_AGENT = `${MANAGED_BY}=${AGENT}`;
const RECORDED = { kind: 'agent-identity', id: AGENT, scope: 'app' } as const;

/** The IDs by which PipeOps identifies the cluster. They are not secret. */
interface Identity {
  namespace: string;
  data: Record<string, string>;
}

/** The vendor's chart gives this ConfigMap another name. */
export async function identityMaps(kube: Kube, namespace: string): Promise<ConfigMap[]> {
  const maps = await kube.list(CONFIG_MAPS, { namespace });
  const isIdentity = ({ metadata }: ConfigMap): boolean =>
    metadata.name === AGENT_STATE || (metadata.name.endsWith('-state') && metadata.labels?.[MANAGED_BY] === AGENT);
  const rank = ({ metadata }: ConfigMap): number => (metadata.name === AGENT_STATE ? 0 : 1);
  return maps.filter(isIdentity).sort((a, b) => rank(a) - rank(b));
}

export async function readIdentity(kube: Kube, namespace: string): Promise<Identity | undefined> {
  const [map] = await identityMaps(kube, namespace);
  return map?.data && { namespace, data: map.data };
}

export function identityObject({ namespace, data }: Identity): KubeObject {
  return { ...CONFIG_MAPS, metadata: { name: AGENT_STATE, namespace, labels: { [MANAGED_BY]: AGENT } }, data };
}

/** Copies an identity that a chart stored under another name to the ConfigMap with the default name. */
export async function gatherIdentity(kube: Kube, namespace: string): Promise<void> {
  const [map] = await identityMaps(kube, namespace);
  if (map?.data && map.metadata.name !== AGENT_STATE) await kube.apply(identityObject({ namespace, data: map.data }));
}

/** The host keeps a copy, so that the identity is still available when the cluster is unreachable. */
export async function recordIdentity(receipt: Receipt, identity: Identity | undefined): Promise<void> {
  await (identity
    ? receipt.record({ ...RECORDED, details: { ...identity } })
    : receipt.forget(RECORDED.kind, RECORDED.id));
}

export function recordedIdentity(receipt: Receipt): Identity | undefined {
  return receipt.find(RECORDED.kind, RECORDED.id)?.details as Identity | undefined;
}

// The cluster's receipt records the agent's last verified registration.

const VERIFIED = 'agent';

export interface Verified {
  revision?: string;
  agentId?: string;
  clusterId?: string;
  /** The cluster IDs that this agent had before, oldest first, separated by commas. */
  formerClusterIds?: string;
}

export async function lastVerified(cluster: Cluster, namespace = ''): Promise<Verified> {
  return (await cluster.receipt()).find(VERIFIED, namespace)?.details ?? {};
}

/** Whether the agent has registered with exactly these settings, and therefore with this token. */
export async function hasRegistered(cluster: Cluster, deployment: Deployment): Promise<boolean> {
  const { revision } = await lastVerified(cluster, deployment.metadata.namespace);
  return !!revision && revision === revisionOf(deployment);
}

/** Whether the receipt already records the revision and cluster ID of the running agent. */
export async function isRegistrationRecorded(kube: Kube, cluster: Cluster, deployment: Deployment): Promise<boolean> {
  const { namespace } = deployment.metadata;
  const [{ clusterId }, state] = await Promise.all([
    lastVerified(cluster, namespace),
    kube.get(CONFIG_MAPS, AGENT_STATE, namespace),
  ]);
  return clusterId === (state?.data?.cluster_id ?? '') && hasRegistered(cluster, deployment);
}

/** Returns a message if the same agent now has a different cluster ID. */
export function clusterIdChange({ agentId, clusterId }: Verified, now: Identity['data'] = {}): string | undefined {
  if (!clusterId || !now.cluster_id || now.agent_id !== agentId || now.cluster_id === clusterId) return undefined;
  return `The cluster's ID at PipeOps has changed from ${clusterId} to ${now.cluster_id}, so PipeOps may list the cluster twice.`;
}

export async function recordRegistration(
  cluster: Cluster,
  deployment: Deployment,
  context: StepContext,
): Promise<void> {
  const { namespace = '' } = deployment.metadata;
  const [known, identity] = await Promise.all([
    knownIdentity(cluster, namespace, context),
    readIdentity(await cluster.kube(context.signal), namespace),
  ]);
  const change = clusterIdChange(known, identity?.data);
  if (change) context.warn('agent.identity', `${change} \`slipway status\` keeps showing the old ID.`);
  const former = [known.agentId === identity?.data.agent_id && known.formerClusterIds, change && known.clusterId];
  const details = {
    revision: revisionOf(deployment) ?? '',
    agentId: identity?.data.agent_id ?? '',
    clusterId: identity?.data.cluster_id ?? '',
    formerClusterIds: former.filter(Boolean).join(', '),
  };
  await (await cluster.receipt()).record({ kind: VERIFIED, id: namespace, scope: 'app', details });
  await recordIdentity(context.receipt, identity);
}

/** After a 401 or a 403 the agent deletes its cluster ID. The next pod must still register with that ID. */
export async function restoreClusterId(cluster: Cluster, namespace: string, context: StepContext): Promise<void> {
  const kube = await cluster.kube(context.signal);
  const [{ agentId, clusterId }, state] = await Promise.all([
    knownIdentity(cluster, namespace, context),
    kube.get(CONFIG_MAPS, AGENT_STATE, namespace),
  ]);
  if (clusterId && state && !state.data?.cluster_id && state.data?.agent_id === agentId)
    await kube.patch(state, { data: { cluster_id: clusterId } });
}

/** An earlier Slipway release recorded the IDs only on the host. */
async function knownIdentity(cluster: Cluster, namespace: string, { receipt }: StepContext): Promise<Verified> {
  const { agent_id: agentId, cluster_id: clusterId } = recordedIdentity(receipt)?.data ?? {};
  return { agentId, clusterId, ...(await lastVerified(cluster, namespace)) };
}
