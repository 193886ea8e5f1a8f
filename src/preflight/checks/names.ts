import { randomBytes } from 'node:crypto';
import { fail, warn } from '../../engine/findings.ts';
import { type Check, listed } from '../check.ts';

/** Blocklists add the link-local address that macOS has on its loopback interface. */
const LOOPBACK = /^(127\.|[0:]+:0*1$|fe80::1%lo)/;

export const localhost: Check = ({ type, facts: { names }, present }) => {
  const id = 'network.localhost';
  if (type !== 'k3s' || !names) return undefined;
  const fix = 'Put "127.0.0.1 localhost" in /etc/hosts, and no other address for that name.';
  const elsewhere = names.localhost.find((address) => !LOOPBACK.test(address));
  if (elsewhere) {
    const isOnly = !names.localhost.some((address) => LOOPBACK.test(address));
    const message = `/etc/hosts maps localhost to ${elsewhere}, so Kubernetes components cannot reach each other.`;
    return (isOnly && !present ? fail : warn)(id, message, fix);
  }
  if (names.localhost.length > 0) return undefined;
  return warn(id, '/etc/hosts has no entry for localhost, so k3s and pods on the host network ask DNS for it.', fix);
};

/** The name is also the value of the label kubernetes.io/hostname. */
const LONGEST_LABEL = 63;

export const nodeNameLength: Check = ({ type, settings: { nodeName = '' } }) => {
  if (type !== 'k3s' || nodeName.length <= LONGEST_LABEL) return undefined;
  const message = `The node's name has ${nodeName.length} characters, and with over ${LONGEST_LABEL} it cannot register.`;
  return fail('node.name', message, 'Pass a shorter --node-name.');
};

const RESERVED_LABEL = /^([^/]+\.)?(kubernetes|k8s)\.io\//;
/** The reserved labels that a kubelet may give its own node. */
const KUBELETS_LABELS = [
  /^([^/]+\.)?(kubelet|node)\.kubernetes\.io\//,
  /^kubernetes\.io\/(hostname|arch|os)$/,
  /^beta\.kubernetes\.io\/(arch|os|instance-type)$/,
  /^(topology|failure-domain\.beta)\.kubernetes\.io\/(region|zone)$/,
];

export const nodeLabels: Check = ({ type, settings, usersOptions }) => {
  const labels = [...(usersOptions?.['node-label'] ?? []), ...(settings.nodeLabel ?? [])];
  const refused = [...new Set(labels.map((label) => label.replace(/=.*/, '')))].filter(
    (key) => RESERVED_LABEL.test(key) && !KUBELETS_LABELS.some((allowed) => allowed.test(key)),
  );
  if (type !== 'k3s' || refused.length === 0) return undefined;
  return fail(
    'node.labels',
    `node-label has ${listed(refused)}. A node may not give itself such a label, so the kubelet would exit.`,
    "Remove it from --node-label or k3s's configuration, and set it with `kubectl label node` afterwards.",
  );
};

export const searchDomains: Check = ({ probes: { wildcardDomain }, usersOptions }) => {
  if (!wildcardDomain || usersOptions?.['resolv-conf']) return undefined;
  return warn(
    'network.search',
    `Every name under the search domain ${wildcardDomain} resolves. Pods try that domain first, so external names resolve to the wrong address.`,
    "Remove the domain from the host's search list, or set resolv-conf in --distro-config to a file without it.",
  );
};

const ANSWER_MS = 2_000;

/** Returns the first domain that has a wildcard record, which is detected by resolving a random name. */
export async function findWildcard(domains: string[], servers?: string[]): Promise<string | undefined> {
  if (domains.length === 0) return undefined;
  const { Resolver } = await import('node:dns/promises');
  const resolver = new Resolver({ timeout: ANSWER_MS, tries: 1 });
  if (servers) resolver.setServers(servers);
  const label = `slipway-${randomBytes(6).toString('hex')}`;
  const answers = await Promise.all(domains.map((domain) => resolver.resolve4(`${label}.${domain}`).catch(() => [])));
  return domains.find((_, index) => answers[index]?.length);
}
