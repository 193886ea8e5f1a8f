import { unescape as percentDecoded } from 'node:querystring';
import { secret } from '../engine/redact.ts';
import { unwrap } from '../settings/input.ts';
import type { Environment } from '../settings/read.ts';

export interface ProxyEnvironment {
  HTTP_PROXY?: string;
  HTTPS_PROXY?: string;
  NO_PROXY?: string;
}

/** Returns the proxy variables that are set, in upper or lower case, under their upper-case names. */
export function proxyEnvironment(environment: Environment = process.env): ProxyEnvironment {
  const values = (name: string): string[] =>
    [name.toLowerCase(), name].map((spelling) => unwrap(environment[spelling] ?? '')).filter(Boolean);
  const found: ProxyEnvironment = {};
  for (const name of ['HTTP_PROXY', 'HTTPS_PROXY'] as const) {
    // If both spellings are set, curl uses the lower-case one.
    const [address] = values(name).map(withPasswordHidden);
    if (address) found[name] = address.includes('://') ? address : `http://${address}`;
  }
  const exempt = new Set(values('NO_PROXY').flatMap(noProxyEntries));
  if (exempt.size > 0) found.NO_PROXY = [...exempt].join(',');
  return found;
}

/** Removes user names and passwords, for display or for a tool that would put them on a command line. */
export function withoutCredentials(proxy: ProxyEnvironment): ProxyEnvironment {
  return Object.fromEntries(Object.entries(proxy).map(([name, value]) => [name, value.replace(/(?<=:\/\/).*@/s, '')]));
}

export function noProxyEntries(noProxy: string): string[] {
  return noProxy.split(/[\s,]+/).filter(Boolean);
}

function withPasswordHidden(address: string): string {
  const password = /^(?:\w+:\/\/)?[^:]*:(.+)@/.exec(address)?.[1];
  if (password) secret(percentDecoded(secret(password)));
  return address;
}
