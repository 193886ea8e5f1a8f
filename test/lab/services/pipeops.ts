import { randomUUID } from 'node:crypto';
import { type IncomingMessage, type ServerResponse, STATUS_CODES } from 'node:http';
import type { Duplex } from 'node:stream';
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

/** `outage` answers the handshake with 503. */
export type PipeOpsMode = 'normal' | 'refuse-after-handshake' | 'outage';

/** A stand-in for the PipeOps control plane: the agent's registration and heartbeats, and nothing else. */
export class PipeOps extends Site {
  private mode: PipeOpsMode = 'normal';
  private readonly registered: Registration[] = [];
  private readonly dialled: { token: string; status: number }[] = [];
  private readonly live = new Map<WebSocket, Registration>();
  private readonly upgrades = new WebSocketServer({ noServer: true });

  constructor(
    certificate: Certificate,
    private tokens: string[],
  ) {
    super(addresses.api, certificate);
    for (const server of this.servers) server.on('upgrade', this.upgrade.bind(this));
  }

  /** Replaces the valid tokens. Agents that are connected stay so. */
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

  protected async respond(_: IncomingMessage, response: ServerResponse) {
    response.writeHead(404).end();
  }

  private handshakeStatus(path: string, token: string) {
    if (this.mode === 'outage') return 503;
    if (path !== '/api/v1/clusters/agent/ws') return 404;
    return this.tokens.includes(token) ? 101 : 401;
  }

  private upgrade(request: IncomingMessage, socket: Duplex, head: Buffer) {
    const token = /^Bearer (.*)$/.exec(request.headers.authorization ?? '')?.[1] ?? '';
    const status = this.handshakeStatus(String(request.url), token);
    this.dialled.push({ token, status });
    socket.on('error', () => {});
    if (status !== 101) return socket.end(`HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\nContent-Length: 0\r\n\r\n`);
    this.upgrades.handleUpgrade(request, socket, head, (link) => {
      link.on('message', (data) => this.receive(link, token, JSON.parse(String(data))));
      link.on('close', () => this.live.delete(link)).on('error', () => {});
    });
  }

  private receive(link: WebSocket, token: string, { type, request_id, payload }) {
    const reply = (type: string, payload: object) =>
      link.send(JSON.stringify({ type, request_id, payload, timestamp: new Date().toISOString() }));
    if (type === 'heartbeat') return reply('heartbeat_ack', {});
    if (type !== 'register') return;
    if (this.mode === 'refuse-after-handshake') return reply('error', { error: 'registration refused' });
    const { agent_id, name, hostname, metadata } = payload;
    const cluster_id = payload.cluster_id || randomUUID();
    const registration = { agent_id, cluster_id, name, token, hostname, mode: metadata?.registration_mode };
    this.registered.push(registration);
    this.live.set(link, registration);
    reply('register_success', { cluster_id, name, status: 'connected' });
  }
}
