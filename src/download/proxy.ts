import { unescape as percentDecoded } from 'node:querystring';
import ipaddr from 'ipaddr.js';
import { usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { noProxyEntries, proxyEnvironment } from '../host/proxy.ts';
import type { Environment } from '../settings/read.ts';

/** The proxy through which `url` is reached, or undefined for a direct connection. */
export function proxyFor(url: URL, environment: Environment = process.env): URL | undefined {
  const proxies = proxyEnvironment(environment);
  const name = url.protocol === 'https:' ? 'HTTPS_PROXY' : 'HTTP_PROXY';
  const address = proxies[name];
  if (!address || bypassesProxy(url, proxies.NO_PROXY ?? '')) return undefined;
  const proxy = URL.parse(address);
  if (proxy && ['http:', 'https:'].includes(proxy.protocol)) return proxy;
  throw usageError(
    'proxy-invalid',
    `${name} is not the URL of an HTTP or HTTPS proxy.`,
    'Write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with special characters in the password percent-encoded.',
  );
}

/** The value of the Proxy-Authorization header, if the proxy URL contains a user name. */
export function proxyCredentials({ username, password }: URL): string | undefined {
  if (!username) return undefined;
  return `Basic ${secret(Buffer.from(percentDecoded(`${username}:${password}`)).toString('base64'))}`;
}

/** Whether `url` is loopback, or is named in `noProxy` by host, domain, address or range, with or without a port. */
export function bypassesProxy(url: URL, noProxy: string): boolean {
  const host = bareHost(url.hostname);
  const port = portOf(url);
  return ['localhost', '127.0.0.0/8', '::1', ...noProxyEntries(noProxy)].some((entry) => {
    const [, name = entry, onlyPort] = /^(\[.*\]|[^:]*):(\d+)$/.exec(entry) ?? [];
    return (onlyPort === undefined || Number(onlyPort) === port) && covers(bareHost(name), host);
  });
}

export function portOf(url: URL): number {
  return Number(url.port || (url.protocol === 'https:' ? 443 : 80));
}

/** Converts a host to lower case, and removes the brackets of an IPv6 address or the final dot of a name. */
export function bareHost(name: string): string {
  return name.toLowerCase().replace(/[[\]]|\.$/g, '');
}

function covers(entry: string, host: string): boolean {
  if (entry === '*') return true;
  if (!ipaddr.isValid(host)) {
    const domain = entry.replace(/^\*?\./, '');
    return host === domain || host.endsWith(`.${domain}`);
  }
  const address = ipaddr.process(host);
  const range = entry.includes('/') ? entry : `${entry}/${entry.includes(':') ? 128 : 32}`;
  if (!ipaddr.isValidCIDR(range)) return false;
  const [network, bits] = ipaddr.parseCIDR(range);
  return network.kind() === address.kind() && address.match(network, bits);
}
