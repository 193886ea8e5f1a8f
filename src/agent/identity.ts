import type { StepContext } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { CONFIG_MAPS, type ConfigMap, type Deployment, type KubeObject, MANAGED_BY } from '../kube/objects.ts';
import { AGENT, AGENT_STATE, revisionOf } from './manifests.ts';

/** The label that the agent puts on its own state. */
export const MADE_BY_AGENT = `${MANAGED_BY}=${AGENT}`;
const NOTED = { kind: 'agent-identity', id: AGENT, scope: 'app' } as const;

/** Who the cluster is to PipeOps. None of it is secret. */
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

/** Gives the usual name to an identity that a chart left under another. */
export async function gatherIdentity(kube: Kube, namespace: string): Promise<void> {
  const [map] = await identityMaps(kube, namespace);
  if (map?.data && map.metadata.name !== AGENT_STATE) await kube.apply(identityObject({ namespace, data: map.data }));
}

/** The host keeps a copy, so that the identity outlives a cluster that can no longer be asked. */
export async function noteIdentity(receipt: Receipt, identity: Identity | undefined): Promise<void> {
  await (identity ? receipt.record({ ...NOTED, details: { ...identity } }) : receipt.forget(NOTED.kind, NOTED.id));
}

export function notedIdentity(receipt: Receipt): Identity | undefined {
  return receipt.find(NOTED.kind, NOTED.id)?.details as Identity | undefined;
}

// What the cluster's receipt says of the agent's last verified registration.

const VERIFIED = 'agent';

export interface Verified {
  revision?: string;
  agentId?: string;
  clusterId?: string;
  /** The cluster IDs that this agent had before, oldest first, with commas between. */
  formerClusterIds?: string;
}

export async function lastVerified(cluster: Cluster, namespace = ''): Promise<Verified> {
  return (await cluster.receipt()).find(VERIFIED, namespace)?.details ?? {};
}

/** Whether these very settings, and so this token, have registered. */
export async function hasRegistered(cluster: Cluster, deployment: Deployment): Promise<boolean> {
  const { revision } = await lastVerified(cluster, deployment.metadata.namespace);
  return !!revision && revision === revisionOf(deployment);
}

/** Whether the receipt has nothing to learn from the agent that runs now. */
export async function isNoted(kube: Kube, cluster: Cluster, deployment: Deployment): Promise<boolean> {
  const { namespace } = deployment.metadata;
  const [{ clusterId }, state] = await Promise.all([
    lastVerified(cluster, namespace),
    kube.get(CONFIG_MAPS, AGENT_STATE, namespace),
  ]);
  return clusterId === (state?.data?.cluster_id ?? '') && hasRegistered(cluster, deployment);
}

/** In words, if the same agent now has another cluster ID. */
export function clusterIdChange({ agentId, clusterId }: Verified, now: Identity['data'] = {}): string | undefined {
  if (!clusterId || !now.cluster_id || now.agent_id !== agentId || now.cluster_id === clusterId) return undefined;
  return `The cluster's ID at PipeOps has changed from ${clusterId} to ${now.cluster_id}, so PipeOps may list the cluster twice.`;
}

export async function noteRegistration(cluster: Cluster, deployment: Deployment, context: StepContext): Promise<void> {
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
  await noteIdentity(context.receipt, identity);
}

/** A 401 or a 403 makes the agent erase its cluster ID. Its next pod is to register under that ID all the same. */
export async function restoreClusterId(cluster: Cluster, namespace: string, context: StepContext): Promise<void> {
  const kube = await cluster.kube(context.signal);
  const [{ agentId, clusterId }, state] = await Promise.all([
    knownIdentity(cluster, namespace, context),
    kube.get(CONFIG_MAPS, AGENT_STATE, namespace),
  ]);
  if (clusterId && state && !state.data?.cluster_id && state.data?.agent_id === agentId)
    await kube.patch(state, { data: { cluster_id: clusterId } });
}

/** An earlier release noted the IDs only on the host. */
async function knownIdentity(cluster: Cluster, namespace: string, { receipt }: StepContext): Promise<Verified> {
  const { agent_id: agentId, cluster_id: clusterId } = notedIdentity(receipt)?.data ?? {};
  return { agentId, clusterId, ...(await lastVerified(cluster, namespace)) };
}
