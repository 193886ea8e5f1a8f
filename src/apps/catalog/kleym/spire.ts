import { type Finding, fail, pass, skip } from '../../../engine/findings.ts';
import type { Kube } from '../../../kube/client.ts';
import { CONFIG_MAPS } from '../../../kube/resources.ts';

/** From SPIRE's own configuration, where its chart and its examples put it. */
export async function spireTrustDomains(kube: Kube): Promise<string[]> {
  const configs = await kube.list(CONFIG_MAPS, { fields: 'metadata.name=spire-server' });
  const domains = configs.flatMap(
    ({ data }) => /^\s*"?trust_domain"?\s*[:=]\s*"([^"]+)"/m.exec(data?.['server.conf'] ?? '')?.[1] ?? [],
  );
  return [...new Set(domains)];
}

export async function checkTrustDomain(wanted: string, kube: Kube): Promise<Finding> {
  const id = 'trust-domain';
  const domains = await spireTrustDomains(kube);
  if (domains.length === 0)
    return skip(id, "SPIRE's configuration was not found, so the trust domain is not compared.");
  if (domains.includes(wanted)) return pass(id, `SPIRE's trust domain is ${wanted} too.`);
  return fail(
    id,
    `SPIRE's trust domain is ${domains.join(' or ')}, not ${wanted}.`,
    `Give --set trust-domain=${domains[0]}.`,
  );
}
