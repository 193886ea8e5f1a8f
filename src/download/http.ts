import type { Readable } from 'node:stream';
import type { Dispatcher } from 'undici/index.js';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { VERSION } from '../engine/version.ts';
import { LIMITS } from '../settings/input.ts';
import type { Settings } from '../settings/table.ts';
import { badRedirect, isCertificateFault, proxyRefused, shown, unreachable, untrusted } from './failures.ts';
import { proxyCredentials, proxyFor } from './proxy.ts';
import { describeCertificate, trustWith } from './trust.ts';

const CONNECT_MS = 10_000;
const STALL_MS = 30_000;
const MOST_REDIRECTS = 10;
/** With the usual 64 kB, a fast download spends its time pausing and resuming the socket. */
const BODY_BUFFER_BYTES = 1 << 20;

export interface NetworkSettings extends Partial<Pick<Settings, 'mirror' | 'caFile'>> {
  /** How many failures in a row may bring no new bytes, and the pause after the first, which doubles each time. */
  patience?: { retries: number; pauseMs: number; stallMs?: number };
}

interface HttpOptions {
  method?: string;
  headers?: Record<string, string>;
  body?: string | Buffer;
  /** False hands back a redirect as it is. Only GET and HEAD are ever redirected. */
  follow?: boolean;
  /** How long the server may be silent. */
  stallMs?: number;
}

export interface HttpResponse {
  status: number;
  headers: Dispatcher.ResponseData['headers'];
  text: string;
}

/** Where `url` is fetched from: with a mirror, https://HOST/PATH is at MIRROR/HOST/PATH. */
export function mirrored(url: string, { mirror }: NetworkSettings): string {
  if (!mirror || url.startsWith(`${mirror}/`)) return url;
  return url.replace(/^https:\/\//, () => `${mirror}/`);
}

/**
 * HTTP through the host's proxy, trusting the system's roots and `caFile`. It applies no mirror.
 * Any status is an answer. The caller reads the body to its end, or dumps it.
 */
export async function httpStream(
  address: string,
  options: HttpOptions,
  { caFile }: NetworkSettings,
  signal?: AbortSignal,
): Promise<Dispatcher.ResponseData> {
  const follows = options.follow !== false && ['GET', 'HEAD'].includes(options.method ?? 'GET');
  let url = new URL(address);
  let { headers } = options;
  for (let hops = 0; hops <= MOST_REDIRECTS; hops++) {
    const response = await send(url, { ...options, headers }, caFile, signal);
    const { location } = response.headers;
    if (!follows || !location || ![301, 302, 303, 307, 308].includes(response.statusCode)) return response;
    await response.body.dump();
    const next = URL.parse(String(location), url.href);
    if (!next || !['https:', url.protocol].includes(next.protocol)) {
      throw badRedirect(address, 'to an address that is not https');
    }
    // Any other header may be a credential, which is for the first server alone.
    if (next.origin !== url.origin) headers = headers?.range ? { range: headers.range } : {};
    url = next;
  }
  throw badRedirect(address, `more than ${MOST_REDIRECTS} times`);
}

/** One request with its whole answer as text, whatever the status. It is neither mirrored nor retried. */
export async function httpRequest(
  url: string,
  options: HttpOptions,
  settings: NetworkSettings,
  signal?: AbortSignal,
): Promise<HttpResponse> {
  const { statusCode, headers, body } = await httpStream(url, options, settings, signal);
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of chunksOf(body, url, signal)) {
    chunks.push(chunk);
    bytes += chunk.length;
    if (bytes > LIMITS.manifestBytes) {
      const limit = `${LIMITS.manifestBytes / 1e6} MB`;
      throw new SlipwayError('download-too-large', `${shown(url)} is over the limit of ${limit}.`, {
        fix: 'Check that this is the address that you meant.',
      });
    }
  }
  return { status: statusCode, headers, text: new TextDecoder().decode(Buffer.concat(chunks)) };
}

/** A body's bytes. A connection that breaks or stalls throws `download-unreachable`. */
export async function* chunksOf(body: Readable, url: string, signal?: AbortSignal): AsyncIterable<Buffer> {
  try {
    for await (const chunk of body) yield chunk;
  } catch (error) {
    signal?.throwIfAborted();
    // The loop leaves what was still buffered, without which a line that breaks early would never advance.
    const rest: Buffer | null = body.read();
    if (rest) yield rest;
    throw unreachable(url, error);
  }
}

async function send(
  url: URL,
  options: HttpOptions,
  caFile?: string,
  signal?: AbortSignal,
): Promise<Dispatcher.ResponseData> {
  const { request } = await import('undici/index.js');
  const { method = 'GET', headers, body, stallMs = STALL_MS } = options;
  const proxy = proxyFor(url);
  const dispatcher = await dispatcherFor(proxy, caFile);
  log(`${method} ${shown(url)}${proxy ? ` through ${proxy.host}` : ''}`);
  try {
    const sending = request(url, {
      dispatcher,
      method,
      headers: { 'user-agent': `slipway/${VERSION}`, ...headers },
      body,
      signal,
      headersTimeout: stallMs,
      bodyTimeout: stallMs,
      highWaterMark: BODY_BUFFER_BYTES,
    });
    return await untilAborted(sending, signal);
  } catch (error) {
    signal?.throwIfAborted();
    if (isCertificateFault(error))
      throw untrusted(url, error, await describeCertificate(url, proxy, trustWith(caFile)));
    const refusal = /^Proxy .*\((4\d\d)\)/.exec(messageOf(error))?.[1];
    throw proxy && refusal ? proxyRefused(proxy, url, Number(refusal)) : unreachable(url, error, proxy);
  }
}

// Shared, so that a checksum and its file travel over one connection.
const dispatchers = new Map<string, Dispatcher>();

async function dispatcherFor(proxy?: URL, caFile?: string): Promise<Dispatcher> {
  const { Agent, ProxyAgent } = await import('undici/index.js');
  const key = `${proxy?.href} ${caFile}`;
  const known = dispatchers.get(key);
  if (known) return known;
  const connect = { ...trustWith(caFile), timeout: CONNECT_MS };
  // Most proxies refuse a tunnel to a plain http port.
  const throughProxy = { requestTls: connect, proxyTls: connect, proxyTunnel: false };
  const dispatcher = proxy
    ? new ProxyAgent({ uri: proxy.origin, token: proxyCredentials(proxy), ...throughProxy })
    : new Agent({ connect });
  dispatchers.set(key, dispatcher);
  return dispatcher;
}

/** undici heeds a signal only once it has connected, which a silent host or proxy can put off. */
function untilAborted<T>(work: Promise<T>, signal?: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const stop = (): void => reject(signal?.reason);
    if (signal?.aborted) stop();
    signal?.addEventListener('abort', stop, { once: true });
    work.then(resolve, reject).finally(() => signal?.removeEventListener('abort', stop));
  });
}
