// Chooses the proxy for a server by the same rules as Go.
import { bypassesProxy } from '../download/proxy.ts';

export interface ProxyChoice {
  url: URL;
  /** The kubeconfig field or the variable that set the proxy. */
  source: string;
}

/** Go interprets the proxy variables differently from curl, whose rules apply to downloads. */
export function proxyFromEnvironment(server: URL, environment = process.env): ProxyChoice | undefined {
  const inUse = (name: string): string => (environment[name] ? name : name.toLowerCase());
  const source = inUse(server.protocol === 'https:' ? 'HTTPS_PROXY' : 'HTTP_PROXY');
  const address = environment[source];
  const url = address && URL.parse(address.includes('://') ? address : `http://${address}`);
  // Only commas separate the entries, and `.example.com` does not match example.com itself.
  const exempt = (environment[inUse('NO_PROXY')] ?? '')
    .split(',')
    .map((entry) => entry.trim().toLowerCase())
    .filter((entry) => !/\s/.test(entry) && /^\*?\.([^:]+)/.exec(entry)?.[1] !== server.hostname);
  return url && !bypassesProxy(server, exempt.join(',')) ? { url, source } : undefined;
}

/** Describes the proxy without its credentials. */
export function describeProxy({ url, source }: ProxyChoice): string {
  return `the proxy ${url.protocol}//${url.host} (from ${source})`;
}
