import { once } from 'node:events';
import http, { type IncomingMessage, type ServerResponse } from 'node:http';
import https from 'node:https';
import type { Socket } from 'node:net';

export type Certificate = { key: Buffer; cert: Buffer };

/** A web server on ports 80 and 443 of one address. */
export abstract class Site {
  protected readonly servers: [plain: http.Server, secure: https.Server];
  private readonly sockets = new Set<Socket>();

  constructor(
    private readonly address: string,
    certificate: Certificate,
  ) {
    const listener = (request: IncomingMessage, response: ServerResponse) =>
      this.respond(request, response).catch((error) => {
        if (response.headersSent) response.destroy();
        else response.writeHead(500).end(`${error}\n`);
      });
    this.servers = [http.createServer(listener), https.createServer(certificate, listener)];
    for (const server of this.servers) {
      server.on('connection', (socket: Socket) => {
        this.sockets.add(socket.on('close', () => this.sockets.delete(socket)));
      });
    }
  }

  protected abstract respond(request: IncomingMessage, response: ServerResponse): Promise<unknown>;

  async start() {
    for (const [index, server] of this.servers.entries()) {
      if (!server.listening) await once(server.listen([80, 443][index], this.address), 'listening');
    }
  }

  /** Drops open connections and refuses new ones. */
  async stop() {
    const closed = this.servers.map((server) => new Promise((resolve) => server.close(resolve)));
    for (const socket of this.sockets) socket.destroy();
    await Promise.all(closed);
  }
}
