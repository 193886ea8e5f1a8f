// Lab hosts share this machine's clock, so these functions change the dates of certificates instead.
import { X509Certificate } from 'node:crypto';
import type { Host } from '../../lab/index.ts';

export const DAY_MS = 86_400_000;
export const ADMIN = '/etc/rancher/k3s/k3s.yaml';
export const TLS = '/var/lib/rancher/k3s/server/tls';
export const KUBELET = '/var/lib/rancher/k3s/agent/client-kubelet.crt';
export const GAUGES = '/var/lib/slipway/metrics/certificates.prom';

const stamp = (days: number) => new Date(Date.now() + days * DAY_MS).toISOString().replace(/[-:T]|\.\d+/g, '');

/** Reissues a certificate with the same key, so that it expires `days` from now. */
export async function reissue(server: Host, host: Host, path: string, authority: string, days: number) {
  const signed = await server.must(
    `openssl x509 -CA ${TLS}/${authority}-ca.crt -CAkey ${TLS}/${authority}-ca.key \\
      -not_before ${stamp(days - 365)} -not_after ${stamp(days)}`,
    { input: await host.read(path) },
  );
  await host.must(`cat >${path}`, { input: signed });
  return signed;
}

/** Makes the certificates of a server, and of the given copies of its kubeconfig, expire in `days`. */
export async function ageServer(server: Host, days: number, copies: string[] = []) {
  const admin = await reissue(server, server, `${TLS}/client-admin.crt`, 'client', days);
  await reissue(server, server, `${TLS}/serving-kube-apiserver.crt`, 'server', days);
  await reissue(server, server, KUBELET, 'client', days);
  await server.must(['sed', '-i', `s#\\(client-certificate-data: \\).*#\\1${btoa(admin)}#`, ADMIN, ...copies]);
}

/** Returns the expiry time of a certificate, or of the first certificate in a kubeconfig. */
export async function endOf(host: Host, path: string) {
  const text = await host.read(path);
  const embedded = /client-certificate-data: (\S+)/.exec(text)?.[1];
  return Date.parse(new X509Certificate(embedded ? atob(embedded) : text).validTo);
}

export const daysLeft = async (host: Host, path: string) =>
  Math.round(((await endOf(host, path)) - Date.now()) / DAY_MS);

export async function gaugesOf(host: Host) {
  const samples = (await host.read(GAUGES)).matchAll(
    /^slipway_certificate_expiry_timestamp_seconds\{certificate="(.*)"\} (\d+)$/gm,
  );
  return Object.fromEntries([...samples].map(([, name, seconds]) => [name, Number(seconds) * 1000]));
}

export const pidOf = (host: Host, unit = 'k3s') => host.must(`systemctl show --value --property=MainPID ${unit}`);
export const renewalLog = (host: Host) =>
  host.must('journalctl --unit=slipway-renew --output=cat --no-pager --lines=60');

/** `ended` differs after each run of the timer's service. */
export async function lastRenewalRun(host: Host) {
  const shown = await host.must(
    'systemctl show -p ActiveState,Result,ExecMainExitTimestampMonotonic slipway-renew.service',
  );
  const value = (name: string) => new RegExp(`^${name}=(.*)`, 'm').exec(shown)?.[1];
  return {
    isOver: ['inactive', 'failed'].includes(value('ActiveState')),
    result: value('Result'),
    ended: value('ExecMainExitTimestampMonotonic'),
  };
}

/** Does what the timer does when it fires. */
export async function fireTimer(host: Host) {
  await host.run('systemctl start slipway-renew.service');
  return { ...(await lastRenewalRun(host)), log: await renewalLog(host) };
}
