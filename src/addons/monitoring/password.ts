import { randomBytes } from 'node:crypto';
import { secret } from '../../engine/redact.ts';
import type { Kube } from '../../kube/client.ts';
import { encodeSecret, named, OURS } from '../../kube/objects.ts';
import { SECRETS } from '../../kube/resources.ts';
import { ENDPOINTS, GRAFANA_SECRET, KEEP } from './names.ts';

export async function hasGrafanaPassword(kube: Kube, namespace: string): Promise<boolean> {
  return !!(await kube.get(SECRETS, GRAFANA_SECRET.name, namespace));
}

/** Made once and outside Helm: Grafana copies it into its database at the first start, and ignores any later one. */
export async function ensureGrafanaPassword(kube: Kube, namespace: string): Promise<void> {
  const { userKey, passwordKey } = GRAFANA_SECRET;
  const password = secret(randomBytes(18).toString('base64url'));
  await createOnce(kube, namespace, encodeSecret({ [userKey]: 'admin', [passwordKey]: password }));
}

/** A Grafana from auto-install has its password in a Secret of Helm's, which must outlive the release as its volume does. */
export async function rescueGrafanaPassword(kube: Kube, namespace: string): Promise<void> {
  const { data } = (await kube.get(SECRETS, ENDPOINTS.grafana.service, namespace)) ?? {};
  if (data?.[GRAFANA_SECRET.passwordKey]) await createOnce(kube, namespace, data);
}

async function createOnce(kube: Kube, namespace: string, data: Record<string, string>): Promise<void> {
  if (await hasGrafanaPassword(kube, namespace)) return;
  const { name } = GRAFANA_SECRET;
  await kube.create({ ...named(SECRETS, name), metadata: { name, namespace, labels: { ...OURS, ...KEEP } }, data });
}
