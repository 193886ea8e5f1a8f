// Reads k3s's certificates on this host, and computes when starting k3s renews them.

import { join } from 'node:path';
import { minorOf } from '../../../download/versions.ts';
import { readText } from '../../../host/files.ts';
import { endOf, kubeconfigEnd } from '../../../kube/expiry.ts';
import { ADMIN_KUBECONFIG, type Role } from '../layout.ts';

export const DAY_MS = 86_400_000;
export const WARN_DAYS = 120;

/** Starting k3s always renews `node` certificates, renews `control-plane` ones near expiry, and never renews a CA. */
type CertificateGroup = 'control-plane' | 'node' | 'authority';

export interface K3sCertificate {
  path: string;
  group: CertificateGroup;
  end: Date;
}

type CertificateSettings = { dataDir: string; kubernetesVersion?: string };

/** The files are listed by name, because earlier releases leave files that k3s no longer uses or renews. */
const OF_SERVER = [
  ...['admin', 'auth-proxy', 'controller', 'k3s-cloud-controller', 'kube-apiserver', 'scheduler', 'supervisor'].map(
    (name) => `client-${name}`,
  ),
  'serving-kube-apiserver',
  'etcd/client',
  'etcd/peer-server-client',
  'etcd/server-client',
];
/** Before May 2025, k3s did not manage these. */
const OF_CONTROLLERS = ['kube-controller-manager', 'kube-scheduler'].map((name) => `${name}/${name}`);
const OF_NODE = ['client-kubelet', 'serving-kubelet', 'client-kube-proxy', 'client-k3s-controller'];
const AUTHORITIES = ['server-ca', 'client-ca', 'request-header-ca', 'etcd/server-ca', 'etcd/peer-ca'];

/** Returns the certificates sorted by expiry, the earliest first. A missing or corrupt file is skipped. */
export async function readCertificates(
  role: Role,
  { dataDir, kubernetesVersion }: CertificateSettings,
): Promise<K3sCertificate[]> {
  const read = async (group: CertificateGroup, path: string, endIn = endOf): Promise<K3sCertificate[]> => {
    const end = endIn(await readText(path).catch(() => undefined));
    return end ? [{ path, group, end }] : [];
  };
  const readAll = (group: CertificateGroup, directory: string, names: string[]): Promise<K3sCertificate[]>[] =>
    names.map((name) => read(group, join(dataDir, directory, `${name}.crt`)));
  const isServer = role === 'server';
  const found = await Promise.all([
    ...(isServer ? readAll('control-plane', 'server/tls', OF_SERVER) : []),
    ...(isServer && isSinceMay2025(kubernetesVersion) ? readAll('control-plane', 'server/tls', OF_CONTROLLERS) : []),
    ...(isServer ? [read('control-plane', ADMIN_KUBECONFIG, kubeconfigEnd)] : []),
    ...readAll('node', 'agent', OF_NODE),
    ...readAll('authority', isServer ? 'server/tls' : 'agent', AUTHORITIES),
  ]);
  return found.flat().sort((one, other) => one.end.getTime() - other.end.getTime());
}

export const daysLeft = (end: Date): number => (end.getTime() - Date.now()) / DAY_MS;

/** Returns the first certificate to expire among those that k3s can renew. */
export function firstToExpire(certificates: K3sCertificate[]): K3sCertificate | undefined {
  return certificates.find(({ group }) => group !== 'authority');
}

export async function expiredCertificate(
  role: Role,
  settings: CertificateSettings,
): Promise<K3sCertificate | undefined> {
  const first = firstToExpire(await readCertificates(role, settings));
  return first && daysLeft(first.end) <= 0 ? first : undefined;
}

/** The patch release of each minor version that was published in May 2025. */
const MAY_2025: Record<number, number> = { 30: 13, 31: 9, 32: 5, 33: 1 };

function isSinceMay2025(version = ''): boolean {
  const [minor, patch] = [minorOf(version), Number(/^v\d+\.\d+\.(\d+)/.exec(version)?.[1])];
  return minor > 33 || patch >= (MAY_2025[minor] ?? Infinity);
}

/** Returns how many days before its expiry this k3s version renews a certificate at startup. */
export function renewalDays({ group }: Pick<K3sCertificate, 'group'>, version: string | undefined): number {
  return group === 'node' || isSinceMay2025(version) ? WARN_DAYS : 90;
}

/** Returns the certificates that are near expiry and that a restart would renew. */
export function dueAmong(certificates: K3sCertificate[], version: string | undefined): K3sCertificate[] {
  return certificates.filter((each) => each.group !== 'authority' && daysLeft(each.end) <= renewalDays(each, version));
}
