// What the cluster's receipt says of the agent's last verified registration.
import type { StepContext } from '../engine/step.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { CONFIG_MAPS, type Deployment } from '../kube/resources.ts';
import { type Identity, notedIdentity, noteIdentity, readIdentity } from './identity.ts';
import { revisionOf } from './link.ts';
import { AGENT_STATE } from './manifests.ts';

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
  if (change) context.warn(`${change} \`slipway status\` keeps showing the old ID.`);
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
