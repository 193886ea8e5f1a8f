import type { Receipt } from '../engine/receipt.ts';
import type { Kube } from '../kube/client.ts';
import { type KubeObject, MANAGED_BY } from '../kube/objects.ts';
import { CONFIG_MAPS, type ConfigMap } from '../kube/resources.ts';
import { AGENT, AGENT_STATE } from './manifests.ts';

/** The label that the agent puts on its own state. */
export const MADE_BY_AGENT = `${MANAGED_BY}=${AGENT}`;
const NOTED = { kind: 'agent-identity', id: AGENT, scope: 'app' } as const;

/** Who the cluster is to PipeOps. None of it is secret. */
export interface Identity {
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
