import type { Kube } from '../../kube/client.ts';
import { CLAIMS, type Claim } from '../../kube/resources.ts';
import { CLAIM_NAMES } from './names.ts';

export async function monitoringClaims(kube: Kube, namespace: string): Promise<Claim[]> {
  const names = Object.values(CLAIM_NAMES);
  return (await kube.list(CLAIMS, { namespace })).filter(({ metadata }) => names.includes(metadata.name));
}
