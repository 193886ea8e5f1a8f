import type { Kube } from '../../kube/client.ts';
import { decodeSecret, encodeSecret, type KubeObject, named, OURS } from '../../kube/objects.ts';
import { type Deployment, SECRETS } from '../../kube/resources.ts';

/** In the cluster from before the first change of a takeover to its end, so that a killed run loses nothing. */
export const AGENT_REPLACED = 'pipeops-agent-replaced';

export interface Replaced {
  deployment: Deployment;
  sources: KubeObject[];
  /** The other objects whose names Slipway's agent takes. */
  displaced: KubeObject[];
  /** The digest of the image that it ran. */
  ranAs?: string;
}

export async function readReplaced(kube: Kube, namespace: string): Promise<Replaced | undefined> {
  const { objects } = decodeSecret(await kube.get(SECRETS, AGENT_REPLACED, namespace));
  return objects ? (JSON.parse(objects) as Replaced) : undefined;
}

export async function saveReplaced(kube: Kube, replaced: Replaced): Promise<void> {
  const metadata = { name: AGENT_REPLACED, namespace: replaced.deployment.metadata.namespace, labels: OURS };
  await kube.apply({ ...SECRETS, metadata, data: encodeSecret({ objects: JSON.stringify(replaced) }) });
}

export function dropReplaced(kube: Kube, { deployment }: Replaced): Promise<void> {
  return kube.remove(named(SECRETS, AGENT_REPLACED, deployment.metadata.namespace));
}
