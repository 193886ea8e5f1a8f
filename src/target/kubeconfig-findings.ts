// Reports problems with the kubeconfigs of a cluster on this host. A healthy kubeconfig produces no finding.
import { X509Certificate } from 'node:crypto';
import { daysLeft, expiredCertificate, WARN_DAYS } from '../distros/k3s/certificates/dates.ts';
import { entryFindings, userEntries } from '../distros/user-kubeconfig.ts';
import { type Finding, fail, warn } from '../engine/findings.ts';
import { describeEnd, endOf, renewalOf } from '../kube/expiry.ts';
import { type ClusterAccess, loadKubeconfig } from '../kube/kubeconfig.ts';
import { waive } from '../preflight/check.ts';
import type { Target } from './target.ts';

/** Other CAs may issue certificates for only a day or a month on purpose. */
const warnDays = (isOfK3s: boolean): number => (isOfK3s ? WARN_DAYS : 30);

async function expiryFindings(id: string, access: ClusterAccess, { onlyOfK3s = false } = {}): Promise<Finding[]> {
  const context = await loadKubeconfig(access).catch(() => undefined);
  const end = endOf(context?.cert);
  if (!context?.cert || !end) return [];
  const isOfK3s = new X509Certificate(context.cert).issuer.includes('k3s-client-ca');
  if ((onlyOfK3s && !isOfK3s) || daysLeft(end) > warnDays(isOfK3s)) return [];
  const { name, user } = context;
  const message = `The client certificate of context ${name} in ${user.file} ${describeEnd(end)}.`;
  return [(end.getTime() < Date.now() ? fail : warn)(id, message, renewalOf(user.file, name))];
}

/** A cluster that is stopped may renew its certificates as it starts. */
async function adminFindings({ local, cluster }: Target): Promise<Finding[]> {
  return local?.state === 'running' ? expiryFindings('kubeconfig.admin-certificate', cluster.access) : [];
}

/** The user's kubeconfig entry, or a kubeconfig from a remote k3s server, is a copy that k3s does not renew. */
export async function kubeconfigStatus(target: Target): Promise<Finding[]> {
  const { local, cluster, receipt } = target;
  const id = 'kubeconfig.certificate';
  if (!local) return expiryFindings(id, cluster.access, { onlyOfK3s: true });
  const entry = userEntries(receipt).at(-1);
  const theirs = entry ? await expiryFindings(id, { files: [entry.file], context: entry.context }) : [];
  // k3s's admin kubeconfig is checked with its other certificates, which have their own finding.
  return [...(cluster.type === 'k3s' ? [] : await adminFindings(target)), ...theirs];
}

export async function kubeconfigChecks(target: Target): Promise<Finding[]> {
  const { local, settings, cluster } = target;
  const theirs = local ? await entryFindings(local.site, local.distro.kubeconfigPath(local.site.key)) : [];
  const expired = cluster.type === 'k3s' && cluster.capabilities.ours && (await expiredCertificate('server', settings));
  const own =
    expired && local?.state === 'running'
      ? [warn('certificates', `${expired.path} ${describeEnd(expired.end)}. An install restarts k3s to renew it.`)]
      : await adminFindings(target);
  return waive([...own, ...theirs], settings);
}
