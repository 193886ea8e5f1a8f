import { isIPv6 } from 'node:net';
import * as parse from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** `HOST` or `HOST:PORT`, written as in a URL. A leading `https://` is removed. */
const hostAndPort: parse.Parser<string> = (value) => {
  const bare = value.replace(/^https:\/\/|\/+$/gi, '');
  const [, inBrackets, plain, port] = (!isIPv6(bare) && /^(?:\[(.+)\]|([^:]+))(?::(\d+))?$/.exec(bare)) || [];
  try {
    const host = parse.hostOrAddress(inBrackets ?? plain ?? bare);
    return `${isIPv6(host) ? `[${host}]` : host}${port ? `:${parse.integer(1, 65535)(port)}` : ''}`;
  } catch {
    throw new parse.InvalidValue('must be a host name or an IP address, which may be followed by :PORT');
  }
};

/** The settings of `kubeconfig` and `dashboard`. None of these is remembered. */
export const EVERYDAY_SETTINGS = {
  address: {
    help: 'The name or address at which the other machine reaches the API, with :PORT if that differs',
    parser: hostAndPort,
    value: 'host',
    otherwise: "The public address, otherwise the node's address",
  },
  kubeconfigOutput: {
    help: 'The file to write',
    parser: (value: string): string => (value === '-' || value === '/dev/stdout' ? '-' : parse.path(value)),
    flag: 'output',
    short: 'o',
    value: 'file',
    otherwise: 'Standard output',
  },
  port: {
    help: 'The loopback port for Grafana',
    parser: parse.integer(1, 65535),
    value: 'port',
    otherwise: 'The first free port from 3000',
  },
} as const satisfies Record<string, Setting>;
