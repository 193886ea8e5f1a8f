import type { Readable } from 'node:stream';
import type { Dispatcher } from 'undici/index.js';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { VERSION } from '../engine/version.ts';
import { LIMITS } from '../settings/input.ts';
import type { Settings } from '../settings/table.ts';
import { badRedirect, isCertificateError, proxyRefused, shown, unreachable, untrusted } from './failures.ts';
import { proxyCredentials, proxyFor } from './proxy.ts';
import { describeCertificate, trustWith } from './trust.ts';

const CONNECT_MS = 10_000;
const STALL_MS = 30_000;
const MAX_REDIRECTS = 10;
/** With the default of 64 kB, a fast download spends most of its time pausing and resuming the socket. */
const BODY_BUFFER_BYTES = 1 << 20;

export interface NetworkSettings extends Partial<Pick<Settings, 'mirror' | 'caFile'>> {
  /**
   * The number of consecutive retries that may receive no new data, and the first backoff delay, which doubles each
   * time.
   */
  patience?: { retries: number; pauseMs: number; stallMs?: number };
}

interface HttpOptions {
  method?: string;
  headers?: Record<string, string>;
  body?: string | Buffer;
  /** With false, a redirect response is returned to the caller. Only GET and HEAD ever follow redirects. */
  follow?: boolean;
  /** The longest time for which the server may send no data. */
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
 * Sends an HTTP request through the host's proxy, trusting the system's CAs and `caFile`. It does not use the mirror.
 * No HTTP status is treated as an error. The caller must read the whole body, or call `dump` on it.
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
  for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
    const response = await send(url, { ...options, headers }, caFile, signal);
    const { location } = response.headers;
    if (!follows || !location || ![301, 302, 303, 307, 308].includes(response.statusCode)) return response;
    await response.body.dump();
    const next = URL.parse(String(location), url.href);
    if (!next || !['https:', url.protocol].includes(next.protocol)) {
      throw badRedirect(address, 'to a URL that is not HTTPS');
    }
    // Any header except Range may contain a credential, which must not be sent to another origin.
    if (next.origin !== url.origin) headers = headers?.range ? { range: headers.range } : {};
    url = next;
  }
  throw badRedirect(address, `more than ${MAX_REDIRECTS} times`);
}

/** Sends one request and returns the whole response as text, with any status. It uses no mirror and no retries. */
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
        fix: 'Check that the URL is correct.',
      });
    }
  }
  return { status: statusCode, headers, text: new TextDecoder().decode(Buffer.concat(chunks)) };
}

/** Yields the chunks of a response body. A connection that breaks or stalls throws `download-unreachable`. */
export async function* chunksOf(body: Readable, url: string, signal?: AbortSignal): AsyncIterable<Buffer> {
  try {
    for await (const chunk of body) yield chunk;
  } catch (error) {
    signal?.throwIfAborted();
    // The loop drops buffered data on an error. Without that data, a connection that always breaks early would make no
    // progress.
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
    if (isCertificateError(error))
      throw untrusted(url, error, await describeCertificate(url, proxy, trustWith(caFile)));
    const refusal = /^Proxy .*\((4\d\d)\)/.exec(messageOf(error))?.[1];
    throw proxy && refusal ? proxyRefused(proxy, url, Number(refusal)) : unreachable(url, error, proxy);
  }
}

// Dispatchers are shared, so that a checksum and its file are downloaded over one connection.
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

/** undici reacts to an abort signal only after it has connected, and an unresponsive host or proxy can delay that. */
function untilAborted<T>(work: Promise<T>, signal?: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const stop = (): void => reject(signal?.reason);
    if (signal?.aborted) stop();
    signal?.addEventListener('abort', stop, { once: true });
    work.then(resolve, reject).finally(() => signal?.removeEventListener('abort', stop));
  });
}
