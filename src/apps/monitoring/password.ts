import { randomBytes } from 'node:crypto';
import { secret } from '../../engine/redact.ts';
import type { Kube } from '../../kube/client.ts';
import { encodeSecret, named, OURS } from '../../kube/objects.ts';
import { SECRETS } from '../../kube/resources.ts';
import { GRAFANA_SECRET, KEEP } from './names.ts';

export async function hasGrafanaPassword(kube: Kube, namespace: string): Promise<boolean> {
  return !!(await kube.get(SECRETS, GRAFANA_SECRET.name, namespace));
}

/** Made once and outside Helm: Grafana copies it into its database at the first start, and ignores any later one. */
export async function ensureGrafanaPassword(kube: Kube, namespace: string): Promise<void> {
  if (await hasGrafanaPassword(kube, namespace)) return;
  const { name, userKey, passwordKey } = GRAFANA_SECRET;
  await kube.create({
    ...named(SECRETS, name),
    metadata: { name, namespace, labels: { ...OURS, ...KEEP } },
    data: encodeSecret({ [userKey]: 'admin', [passwordKey]: secret(randomBytes(18).toString('base64url')) }),
  });
}
