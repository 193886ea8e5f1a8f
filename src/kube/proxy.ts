// Which proxy leads to a server, as Go chooses it.
import { bypassesProxy } from '../download/proxy.ts';

export interface ProxyChoice {
  url: URL;
  /** The field or the variable that named it. */
  source: string;
}

/** Go reads these variables otherwise than curl, whose rules the downloads follow. */
export function proxyFromEnvironment(server: URL, environment = process.env): ProxyChoice | undefined {
  const inUse = (name: string): string => (environment[name] ? name : name.toLowerCase());
  const source = inUse(server.protocol === 'https:' ? 'HTTPS_PROXY' : 'HTTP_PROXY');
  const address = environment[source];
  const url = address && URL.parse(address.includes('://') ? address : `http://${address}`);
  // Only commas part the entries, and `.example.com` does not cover example.com itself.
  const exempt = (environment[inUse('NO_PROXY')] ?? '')
    .split(',')
    .map((entry) => entry.trim().toLowerCase())
    .filter((entry) => !/\s/.test(entry) && /^\*?\.([^:]+)/.exec(entry)?.[1] !== server.hostname);
  return url && !bypassesProxy(server, exempt.join(',')) ? { url, source } : undefined;
}

/** Without its credentials. */
export function describeProxy({ url, source }: ProxyChoice): string {
  return `the proxy ${url.protocol}//${url.host} (from ${source})`;
}
