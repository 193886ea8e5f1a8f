import { networkInterfaces } from 'node:os';
import { join } from 'node:path';
import { portOf } from '../../download/proxy.ts';
import { withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { canConnect } from '../../host/connect.ts';
import { exec } from '../../host/exec.ts';
import { removeFile, writeAtomically } from '../../host/files.ts';
import { clusterDirectory } from '../../host/paths.ts';
import { type ProxyEnvironment, proxyEnvironment } from '../../host/proxy.ts';
import type { LocalCluster } from '../distro.ts';
import { runtimeOf } from './runtime.ts';

const PROXIES = ['HTTP_PROXY', 'HTTPS_PROXY'] as const;
const CONNECT_MS = 2_000;
const LOOPBACK_HOST = /^(localhost|.+\.localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?\])$/;
/** The pools from which Docker, Podman and minikube assign node addresses. The exact subnet is not known in advance. */
const NODE_RANGES = { docker: ['172.16.0.0/12', '192.168.0.0/16'], podman: ['10.88.0.0/15', '192.168.0.0/16'] };

/**
 * Returns the host's proxies at addresses that a node can reach, with all cluster traffic in NO_PROXY. The result is
 * empty if there is no proxy.
 */
export async function nodeProxy(
  site: LocalCluster,
  signal: AbortSignal,
  nodeNames: string[] = [],
): Promise<ProxyEnvironment> {
  const host = proxyEnvironment();
  const proxy: ProxyEnvironment = {};
  for (const name of PROXIES) {
    const address = host[name];
    if (address) proxy[name] = await asSeenFromNodes(name, address, site, signal);
  }
  if (Object.keys(proxy).length === 0) return proxy;
  const { podCidr, serviceCidr } = site.settings;
  const exempt = [
    ...(host.NO_PROXY?.split(',') ?? []),
    ...['localhost', '127.0.0.1', '.svc', '.cluster.local', podCidr, serviceCidr],
    ...NODE_RANGES[runtimeOf(site.facts)],
    ...nodeNames,
  ];
  return { ...proxy, NO_PROXY: [...new Set(exempt)].filter(Boolean).join(',') };
}

/** Sets both the upper-case and the lower-case variables, so that the host's own values are not inherited. */
export function asEnvironment(proxy: ProxyEnvironment): Record<string, string | undefined> {
  const names = [...PROXIES, 'NO_PROXY'] as const;
  return Object.fromEntries(names.flatMap((name) => [name, name.toLowerCase()].map((each) => [each, proxy[name]])));
}

export const PROXY_DROP_IN = '/etc/systemd/system/containerd.service.d/slipway-proxy.conf';

export const proxyFile = (key: string): string => join(clusterDirectory(key), 'proxy.conf');

/** Writes the drop-in for the nodes' containerd, and returns whether there is one. */
export async function saveProxy(key: string, proxy: ProxyEnvironment): Promise<boolean> {
  const hasProxy = Object.keys(proxy).length > 0;
  await (hasProxy ? writeAtomically(proxyFile(key), proxyDropIn(proxy)) : removeFile(proxyFile(key)));
  return hasProxy;
}

export function proxyDropIn(proxy: ProxyEnvironment): string {
  const lines = Object.entries(proxy).map(([name, value]) => `Environment=${JSON.stringify(`${name}=${value}`)}`);
  return `[Service]\n${lines.join('\n').replaceAll('%', '%%')}\n`;
}

async function asSeenFromNodes(
  name: string,
  address: string,
  site: LocalCluster,
  signal: AbortSignal,
): Promise<string> {
  const url = URL.parse(address);
  if (!url || !LOOPBACK_HOST.test(url.hostname)) return address;
  const port = portOf(url);
  const loopback = `${url.hostname}:${port}`;
  const reachable = await hostAddressWith(port, site, signal);
  if (reachable) {
    url.hostname = reachable;
    return url.href.replace(/\/$/, '');
  }
  throw new SlipwayError(
    'proxy-on-loopback',
    `${name} is a proxy on this host's loopback (${loopback}), and inside a node that address is the node itself.`,
    {
      evidence: `Nothing listens on port ${port} at any other address of this host.`,
      fix: `Let the proxy listen on the container bridge too, or set ${name} to a proxy that containers can reach.`,
    },
  );
}

async function hostAddressWith(
  port: number,
  { facts }: LocalCluster,
  signal: AbortSignal,
): Promise<string | undefined> {
  const program = runtimeOf(facts);
  // On these hosts, the runtime's virtual machine forwards a special host name to the host's loopback.
  if (facts.os === 'darwin' || facts.runtime?.desktop)
    return program === 'docker' ? 'host.docker.internal' : 'host.containers.internal';
  const own = Object.values(networkInterfaces())
    .flatMap((addresses) => addresses ?? [])
    .filter(({ family, internal }) => family === 'IPv4' && !internal)
    .map(({ address }) => address);
  // The bridge is tried first, because its address does not change when the host moves to another network.
  const format = '{{range .IPAM.Config}}{{.Gateway}} {{end}}';
  const bridge = await exec([program, 'network', 'inspect', 'bridge', '--format', format], { signal });
  for (const address of [...(bridge.stdout.match(/\d+(\.\d+){3}/g) ?? []), ...own]) {
    // Binding to the same address fails immediately if the address does not belong to this host.
    if (await canConnect({ host: address, port, localAddress: address }, withTimeout(CONNECT_MS))) return address;
  }
  return undefined;
}
