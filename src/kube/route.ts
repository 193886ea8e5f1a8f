// Connects to a server as Go programs do: through the proxy if there is one, with end-to-end TLS.
import { once } from 'node:events';
import { connect, isIP, type Socket } from 'node:net';
import { unescape as percentDecoded } from 'node:querystring';
import tls from 'node:tls';
import { Agent, type buildConnector, Client, type Dispatcher } from 'undici/index.js';
import { bareHost, portOf, proxyCredentials } from '../download/proxy.ts';
import { withTimeout } from '../engine/async.ts';
import { secret } from '../engine/redact.ts';

const CONNECT_TIMEOUT_MS = 5_000;
const THROUGH_PROXY_TIMEOUT_MS = 10_000;
const ANSWER_TIMEOUT_MS = 30_000;
const KEEP_ALIVE_MS = 30_000;
const SOCKS_PORT = 1080;

export interface TlsSettings {
  ca?: string;
  cert?: string;
  key?: string;
  serverName?: string;
  insecure?: boolean;
}

/**
 * The connections to one server. undici's proxy agents cannot verify a custom server name or connect to an IP address.
 */
export class ServerRoute {
  private readonly agent: Agent;
  /**
   * Plain HTTP is forwarded by an HTTP proxy without a tunnel, because many proxies allow CONNECT only to TLS ports.
   */
  private readonly forwarder?: URL;

  constructor(
    private readonly server: URL,
    private readonly settings: TlsSettings,
    private readonly proxy?: URL,
  ) {
    secret(percentDecoded(secret(proxy?.password ?? '')));
    if (server.protocol === 'http:' && proxy?.protocol.startsWith('http')) this.forwarder = proxy;
    const open: buildConnector.connector = (_, done) =>
      void this.open().then(
        (socket) => done(null, socket),
        (error) => done(error, null),
      );
    this.agent = new Agent({ connect: open, headersTimeout: ANSWER_TIMEOUT_MS, bodyTimeout: 0 });
  }

  request(
    url: URL,
    options: Pick<Dispatcher.RequestOptions, 'method' | 'body' | 'signal'> & { headers?: object },
  ): Promise<Dispatcher.ResponseData> {
    const { forwarder } = this;
    const headers = { ...options.headers, 'proxy-authorization': forwarder && proxyCredentials(forwarder) };
    const path = `${forwarder ? url.origin : ''}${url.pathname}${url.search}`;
    return this.agent.request({ ...options, origin: url.origin, path, headers });
  }

  private async open(): Promise<Socket> {
    const { server, proxy, forwarder } = this;
    const ms = proxy ? THROUGH_PROXY_TIMEOUT_MS : CONNECT_TIMEOUT_MS;
    const signal = withTimeout(ms);
    try {
      if (!proxy || forwarder) return await this.dial(forwarder ?? server, signal);
      const tunnel = await (proxy.protocol.startsWith('socks')
        ? socksTunnel(proxy, server)
        : this.tunnel(proxy, signal));
      return server.protocol === 'https:' ? await this.dial(server, signal, tunnel) : tunnel;
    } catch (error) {
      throw signal.aborted ? new Error(`The connection timed out after ${ms / 1000} s.`) : error;
    }
  }

  /** As in Go, an HTTPS proxy is verified against the same CA as the server. */
  private async dial(url: URL, signal: AbortSignal, tunnel?: Socket): Promise<Socket> {
    const address = { host: bareHost(url.hostname), port: portOf(url) };
    const { ca, cert, key, serverName, insecure } = this.settings;
    const name = serverName ? bareHost(serverName) : address.host;
    const isSecure = url.protocol === 'https:';
    const socket = isSecure
      ? tls.connect({
          ...{ ...address, socket: tunnel, ca, cert, key },
          servername: isIP(name) ? '' : name,
          checkServerIdentity: (_, shown) => tls.checkServerIdentity(name, shown),
          rejectUnauthorized: !insecure,
          // Go trusts every certificate in the bundle, including an intermediate CA.
          allowPartialTrustChain: true,
          ALPNProtocols: ['http/1.1'],
        })
      : connect(address);
    try {
      await once(socket, isSecure ? 'secureConnect' : 'connect', { signal });
      return socket.setNoDelay(true).setKeepAlive(true, KEEP_ALIVE_MS);
    } catch (error) {
      socket.destroy();
      tunnel?.destroy();
      throw error;
    } finally {
      // undici adds its own error listener late or never, and an unhandled error event would crash the process.
      for (const each of [socket, tunnel]) each?.on('error', () => {});
    }
  }

  private async tunnel(proxy: URL, signal: AbortSignal): Promise<Socket> {
    const toProxy = await this.dial(proxy, signal);
    const client = new Client(proxy.origin, { connect: (_, done) => queueMicrotask(() => done(null, toProxy)) });
    const path = `${this.server.hostname}:${portOf(this.server)}`;
    const headers = { host: path, 'proxy-authorization': proxyCredentials(proxy) };
    const { statusCode, socket } = await client.connect({ path, headers, signal });
    if (statusCode === 200) return socket as Socket;
    socket.on('error', () => {}).destroy();
    throw new Error(`The proxy returned HTTP ${statusCode} for CONNECT ${path}.`);
  }
}

/** The proxy resolves the server's name. */
async function socksTunnel({ hostname, port, username, password }: URL, server: URL): Promise<Socket> {
  const { SocksClient } = await import('socks');
  const login = username ? { userId: percentDecoded(username), password: percentDecoded(password) } : {};
  const { socket } = await SocksClient.createConnection({
    command: 'connect',
    proxy: { type: 5, host: bareHost(hostname), port: Number(port || SOCKS_PORT), ...login },
    destination: { host: bareHost(server.hostname), port: portOf(server) },
    timeout: THROUGH_PROXY_TIMEOUT_MS,
  });
  return socket;
}
