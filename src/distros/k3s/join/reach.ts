import dns from 'node:dns/promises';
import { once } from 'node:events';
import { connect, isIP } from 'node:net';
import { bareHost, portOf } from '../../../download/proxy.ts';
import { withTimeout } from '../../../engine/async.ts';
import { codeOf, messageOf, SlipwayError, usageError } from '../../../engine/errors.ts';
import { parseJson } from '../../../engine/values.ts';
import { readText } from '../../../host/files.ts';
import { API_PORT } from '../layout.ts';
import { type ClusterCa, clusterCa } from './token.ts';

/** The timeout for each request that a join sends before it installs anything. */
const ANSWER_WITHIN_MS = 8_000;
const LARGEST_ANSWER_BYTES = 1_000_000;
const SECONDS = ANSWER_WITHIN_MS / 1000;

/** What can be learnt of a server without trusting it. */
export interface Reached {
  ca: ClusterCa;
  /** This host's address on the route to it. */
  localAddress?: string;
  /** How far this host's clock is ahead of the server's. */
  clockAheadMs?: number;
}

export function serverOrigin(server: string): string {
  const { protocol, host, origin } = new URL(server);
  if (protocol === 'https:') return origin;
  throw usageError('bad-setting', `The server is ${server}, but k3s supports only https.`, `Use https://${host}.`);
}

/** Tests DNS, TCP and TLS in that order, each with its own timeout and error. Nothing secret is sent. */
export async function reach(server: string, signal: AbortSignal): Promise<Reached> {
  const url = new URL(server);
  await requireName(bareHost(url.hostname), signal);
  try {
    const localAddress = await requireTcp(url, signal);
    return { localAddress, ...(await fetchCa(server, signal)) };
  } catch (error) {
    if (url.port || !(error instanceof SlipwayError)) throw error;
    throw new SlipwayError('join-port-missing', `${server} has no port, and there is no k3s server on port 443.`, {
      evidence: error.message,
      fix: `k3s listens on ${API_PORT}: use ${server}:${API_PORT}.`,
    });
  }
}

async function requireName(name: string, signal: AbortSignal): Promise<void> {
  if (isIP(name)) return;
  const answered = (looking: Promise<unknown>): Promise<unknown> =>
    Promise.race([
      looking,
      once(withTimeout(ANSWER_WITHIN_MS, signal), 'abort').then(() => {
        throw new Error(`No name server responded within ${SECONDS} s`);
      }),
    ]);
  const isMulticast = name.endsWith('.local') && !(await isInHostsFile(name));
  try {
    // The system may resolve a .local name with multicast DNS, which k3s's own resolver does not support.
    await answered(isMulticast ? dns.resolve4(name) : dns.lookup(name));
  } catch (error) {
    const fix = `Use the server's IP address, or add ${name} to DNS or to /etc/hosts.`;
    throw isMulticast
      ? new SlipwayError('join-name-multicast', `k3s cannot resolve ${name}: it does not support multicast DNS.`, {
          fix,
        })
      : new SlipwayError('join-name-unknown', `The server's name, ${name}, does not resolve on this host.`, {
          evidence: messageOf(error),
          fix,
        });
  }
}

async function isInHostsFile(name: string): Promise<boolean> {
  const hosts = (await readText('/etc/hosts')) ?? '';
  return hosts.replace(/#.*/g, '').toLowerCase().split(/\s+/).includes(name);
}

async function requireTcp(url: URL, signal: AbortSignal): Promise<string | undefined> {
  const port = portOf(url);
  const where = `${url.hostname}:${port}`;
  const socket = connect({ host: bareHost(url.hostname), port });
  try {
    await once(socket, 'connect', { signal: withTimeout(ANSWER_WITHIN_MS, signal) });
    return socket.localAddress?.replace(/^::ffff:/, '');
  } catch (error) {
    if (codeOf(error) === 'ECONNREFUSED') {
      throw new SlipwayError('join-connection-refused', `${where} refuses connections.`, {
        fix: 'Check the address and port, that k3s runs there (`slipway status`), and that no firewall rejects this host.',
      });
    }
    const isSilent = error instanceof Error && error.name === 'AbortError';
    throw new SlipwayError('join-unreachable', `${where} cannot be reached from this host.`, {
      evidence: isSilent ? `No response to a TCP connection within ${SECONDS} s` : messageOf(error),
      fix: `Check the address, and open TCP port ${port} to this host in the server's and the provider's firewalls.`,
    });
  } finally {
    socket.on('error', () => {}).destroy();
  }
}

async function fetchCa(server: string, signal: AbortSignal): Promise<Omit<Reached, 'localAddress'>> {
  const fix = 'Check the address and port. A load balancer in front of k3s must pass TCP through unchanged.';
  const { status, text, time } = await ask(server, '/cacerts', {}, signal).catch((error) => {
    throw new SlipwayError('join-tls-failed', `${server} accepts connections, but does not respond over TLS.`, {
      evidence: messageOf(error),
      fix,
    });
  });
  const ca = status === 200 ? clusterCa(text) : undefined;
  if (ca) return { ca, clockAheadMs: time && Date.now() - time };
  throw new SlipwayError('join-not-k3s', `${server} is not a k3s server.`, {
    evidence: `/cacerts returned ${status}, with no certificate`,
    fix,
  });
}

interface Credentials {
  /** This is omitted only to fetch the CA itself, when nothing secret is sent. */
  ca?: string;
  cert?: string;
  key?: string;
  authorization?: string;
}

export interface Answer {
  status: number;
  text: string;
  /** The server's clock, in milliseconds. */
  time?: number;
}

/**
 * Sends one request to a k3s server. It never uses a proxy, because k3s is configured not to use one for its server.
 */
export async function ask(
  server: string,
  path: string,
  { authorization, ...tls }: Credentials,
  signal: AbortSignal,
): Promise<Answer> {
  const { Client } = await import('undici/index.js');
  const connect = { ...tls, rejectUnauthorized: tls.ca !== undefined, timeout: ANSWER_WITHIN_MS };
  const client = new Client(server, { connect, maxResponseSize: LARGEST_ANSWER_BYTES });
  const deadline = withTimeout(ANSWER_WITHIN_MS, signal);
  // A request that is still connecting ignores its abort signal.
  const giveUp = (): void => client.destroy(deadline.reason ?? null, () => {});
  deadline.addEventListener('abort', giveUp);
  try {
    const { statusCode, headers, body } = await client.request({ method: 'GET', path, headers: { authorization } });
    return { status: statusCode, text: await body.text(), time: Date.parse(String(headers.date)) || undefined };
  } finally {
    deadline.removeEventListener('abort', giveUp);
    giveUp();
  }
}

export function jsonOf<T>(answer: Answer | undefined): T | undefined {
  return answer?.status === 200 ? parseJson<T>(answer.text) : undefined;
}
