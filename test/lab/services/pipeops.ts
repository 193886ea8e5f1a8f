import { randomUUID } from 'node:crypto';
import { type IncomingMessage, type ServerResponse, STATUS_CODES } from 'node:http';
import type { Duplex } from 'node:stream';
import { json } from 'node:stream/consumers';
import { type WebSocket, WebSocketServer } from 'ws';
import { addresses } from './addresses.ts';
import { type Certificate, Site } from './site.ts';

export type Registration = {
  agent_id: string;
  cluster_id: string;
  name: string;
  token: string;
  /** The pod's name, in a cluster. */
  hostname: string;
  mode: 'fresh' | 'resume';
};

/** `outage` refuses every handshake with 503, and `forbidden` with 403. */
export type PipeOpsMode = 'normal' | 'refuse-after-handshake' | 'outage' | 'forbidden';

/** A stand-in for PipeOps: registration at the API, heartbeats at the gateway, and a record of the routes. */
export class PipeOps extends Site {
  private mode: PipeOpsMode = 'normal';
  private readonly registered: Registration[] = [];
  private readonly dialled: { token: string; status: number }[] = [];
  private readonly live = new Map<WebSocket, Registration>();
  private readonly deleted = new Set<string>();
  private readonly routeRequests: { path: string; body: unknown }[] = [];
  private heartbeat?: Record<string, unknown>;
  private readonly upgrades = new WebSocketServer({ noServer: true });

  constructor(
    certificate: Certificate,
    private tokens: string[],
  ) {
    super(addresses.api, certificate);
    for (const server of this.servers) server.on('upgrade', this.upgrade.bind(this));
  }

  /** Replaces the valid tokens. Existing connections are kept. */
  setTokens(tokens: string[]) {
    this.tokens = tokens;
  }

  setMode(mode: PipeOpsMode) {
    this.mode = mode;
  }

  /** Every successful registration, oldest first. */
  registrations() {
    return this.registered;
  }

  /** The registrations whose agent is connected now. */
  connected() {
    return [...this.live.values()];
  }

  handshakes() {
    return this.dialled;
  }

  lastHeartbeat() {
    return this.heartbeat;
  }

  routes() {
    return this.routeRequests;
  }

  /** Closes every agent's connection, as a restart of the gateway does. */
  dropLinks() {
    for (const link of this.upgrades.clients) link.terminate();
    this.live.clear();
  }

  /**
   * Deletes a cluster, as the dashboard does. An agent that registers with this ID is told that there is no such
   * cluster.
   */
  deleteCluster(clusterId: string) {
    this.deleted.add(clusterId);
  }

  protected async respond(request: IncomingMessage, response: ServerResponse) {
    if (request.method !== 'POST' || !request.url.startsWith('/api/v1/gateway/routes/'))
      return response.writeHead(404).end();
    this.routeRequests.push({ path: request.url, body: await json(request) });
    response.writeHead(200, { 'content-type': 'application/json' }).end('{}');
  }

  private handshakeStatus(path: string, token: string) {
    if (this.mode === 'outage') return 503;
    if (this.mode === 'forbidden') return 403;
    if (path !== '/api/v1/clusters/agent/ws' && path !== '/ws') return 404;
    return this.tokens.includes(token) ? 101 : 401;
  }

  private upgrade(request: IncomingMessage, socket: Duplex, head: Buffer) {
    const token = /^Bearer (.*)$/.exec(request.headers.authorization ?? '')?.[1] ?? '';
    const { pathname, searchParams } = new URL(request.url, 'http://api.lab.test');
    const status = this.handshakeStatus(pathname, token);
    this.dialled.push({ token, status });
    socket.on('error', () => {});
    if (status !== 101) return socket.end(`HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\nContent-Length: 0\r\n\r\n`);
    const gateway = `${'encrypted' in socket ? 'wss' : 'ws'}://gateway.lab.test/ws`;
    this.upgrades.handleUpgrade(request, socket, head, (link) => {
      const registration = this.registered.findLast(
        ({ cluster_id }) => cluster_id === searchParams.get('cluster_uuid'),
      );
      if (registration) this.live.set(link, registration);
      link.on('message', (data) => this.receive(link, token, gateway, JSON.parse(String(data))));
      link.on('close', () => this.live.delete(link)).on('error', () => {});
    });
  }

  private receive(link: WebSocket, token: string, gateway: string, { type, request_id, payload }) {
    const reply = (type: string, payload: object) =>
      link.send(JSON.stringify({ type, request_id, payload, timestamp: new Date().toISOString() }));
    if (type === 'heartbeat') {
      this.heartbeat = payload;
      return reply('heartbeat_ack', {});
    }
    if (type !== 'register') return;
    if (this.mode === 'refuse-after-handshake') return reply('error', { error: 'registration refused' });
    if (this.deleted.has(payload.cluster_id)) return reply('error', { error: 'cluster not found' });
    const { agent_id, name, hostname, metadata } = payload;
    const cluster_id = payload.cluster_id || randomUUID();
    this.registered.push({ agent_id, cluster_id, name, token, hostname, mode: metadata?.registration_mode });
    reply('register_success', { cluster_id, name, status: 'connected', gateway_ws_url: gateway });
  }
}
