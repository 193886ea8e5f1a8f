import { once } from 'node:events';
import http, { type IncomingMessage } from 'node:http';
import { connect } from 'node:net';
import { addresses } from './addresses.ts';
import type { Dns } from './dns.ts';

export type ProxyRequest = { method: string; target: string; client: string; authorization?: string };

/** A forward proxy that reaches lab names only. */
export class ForwardProxy {
  private log: ProxyRequest[] = [];

  constructor(private readonly dns: Dns) {}

  requests() {
    return this.log;
  }

  clearRequests() {
    this.log = [];
  }

  private admit({ method = '', url: target = '', socket, headers }: IncomingMessage) {
    this.log.push({
      method,
      target,
      client: String(socket.remoteAddress),
      authorization: headers['proxy-authorization'],
    });
    const text = method === 'CONNECT' ? `http://${target}` : target;
    const url = URL.canParse(text) ? new URL(text) : undefined;
    const host = url && this.dns.lookup(url.hostname);
    return host ? { host, port: Number(url.port || 80), path: url.pathname + url.search } : undefined;
  }

  async start() {
    const server = http.createServer((request, response) => {
      const target = this.admit(request);
      if (!target) return response.writeHead(403).end();
      const onward = http.request({ ...target, method: request.method, headers: request.headers }, (answer) =>
        answer
          .on('error', () => response.destroy())
          .pipe(response.writeHead(Number(answer.statusCode), answer.headers)),
      );
      request.pipe(
        onward.on('error', () => (response.headersSent ? response.destroy() : response.writeHead(502).end())),
      );
    });
    server.on('connect', (request, client, early) => {
      const target = this.admit(request);
      client.on('error', () => {});
      if (!target) return client.end('HTTP/1.1 403 Forbidden\r\n\r\n');
      let open = false;
      const onward = connect(target.port, target.host, () => {
        open = true;
        client.write('HTTP/1.1 200 Connection established\r\n\r\n');
        onward.write(early);
        client.pipe(onward).pipe(client);
      });
      onward.on('error', () => client.end(open ? '' : 'HTTP/1.1 502 Bad Gateway\r\n\r\n'));
      client.on('close', () => onward.destroy());
    });
    await once(server.listen(3128, addresses.proxy), 'listening');
  }
}
