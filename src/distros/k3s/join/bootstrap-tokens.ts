import { randomInt } from 'node:crypto';
import { secret } from '../../../engine/redact.ts';
import type { Kube } from '../../../kube/client.ts';
import { type ClusterAccess, loadKubeconfig } from '../../../kube/kubeconfig.ts';
import { decodeSecret, encodeSecret, type KubeObject, named, OURS, SECRETS } from '../../../kube/objects.ts';
import { clusterCa } from './token.ts';

const TYPE = 'bootstrap.kubernetes.io/token';
const NAMESPACE = 'kube-system';

/** A token without its secret. These are Kubernetes' own, so `k3s token` sees and makes the same ones. */
export interface TokenEntry {
  id: string;
  /** Left out for one that never expires. */
  expires?: string;
  description?: string;
}

interface IssuedToken {
  id: string;
  token: string;
  expires: string;
}

/** A token that admits workers until it expires, and names the cluster's CA. */
export async function issueToken(
  kube: Kube,
  access: ClusterAccess,
  { ttlMs, description }: { ttlMs: number; description: string },
): Promise<IssuedToken> {
  const caData = (await loadKubeconfig(access)).getCurrentCluster()?.caData ?? '';
  const ca = clusterCa(Buffer.from(caData, 'base64').toString());
  if (!ca) throw new Error("k3s's kubeconfig holds no CA certificate");
  const [id, password] = [randomWord(6), secret(randomWord(16))];
  const expires = new Date(Math.ceil((Date.now() + ttlMs) / 1000) * 1000).toISOString().replace('.000', '');
  const object = secretOf(id);
  await kube.create({
    ...object,
    metadata: { ...object.metadata, labels: OURS },
    type: TYPE,
    data: encodeSecret({
      'token-id': id,
      'token-secret': password,
      expiration: expires,
      description,
      'usage-bootstrap-authentication': 'true',
      'usage-bootstrap-signing': 'true',
      'auth-extra-groups': 'system:bootstrappers:k3s:default-node-token',
    }),
  });
  return { id, expires, token: `K10${ca.hash}::${id}.${password}` };
}

/** Those that still admit a worker. */
export async function listTokens(kube: Kube): Promise<TokenEntry[]> {
  const stored = await kube.list(SECRETS, { namespace: NAMESPACE, fields: `type=${TYPE}` });
  return stored
    .map(decodeSecret)
    .map((fields) => ({ id: fields['token-id'] ?? '', expires: fields.expiration, description: fields.description }))
    .filter(({ expires }) => !expires || Date.parse(expires) > Date.now());
}

export function revokeToken(kube: Kube, id: string): Promise<void> {
  return kube.remove(secretOf(id));
}

function secretOf(id: string): KubeObject {
  return named(SECRETS, `bootstrap-token-${id}`, NAMESPACE);
}

function randomWord(length: number): string {
  return Array.from({ length }, () => randomInt(36).toString(36)).join('');
}
