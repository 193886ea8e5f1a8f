// The proxies that may be between a client and an API server. All of them listen on one given address.
import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import net from 'node:net';

/** Returns the target that a proxy connects to for a host and a port, or undefined to refuse. */
type Lead = (host: string, port: number) => { host: string; port: number } | undefined;

export async function listen<S extends net.Server>(server: S, host = '127.0.0.1', port = 0) {
  await once(server.listen(port, host), 'listening');
  return Object.assign(server, { port: (server.address() as net.AddressInfo).port });
}

function join(client: net.Socket, target: { host: string; port: number }, opened: string | Buffer) {
  const onward = net.connect(target, () => {
    client.write(opened);
    client.pipe(onward).pipe(client);
  });
  onward.on('error', () => client.destroy());
  client.on('close', () => onward.destroy());
}

/** It tunnels with CONNECT, and forwards plain HTTP. `login` is USER:PASSWORD. */
export function httpProxy(lead: Lead, { login = '', tls = undefined as https.ServerOptions | undefined } = {}) {
  const server = tls ? https.createServer(tls) : http.createServer();
  const admit = ({ headers }: http.IncomingMessage, { hostname, port }: URL) =>
    (!login || headers['proxy-authorization'] === `Basic ${btoa(login)}`) && lead(hostname, Number(port || 80));
  server.on('request', (request, response) => {
    const url = new URL(String(request.url), 'http://nowhere');
    const target = admit(request, url);
    if (!target) return response.writeHead(407).end();
    const { method, headers } = request;
    const onward = http.request({ ...target, method, headers, path: url.pathname + url.search }, (answer) =>
      answer.pipe(response.writeHead(Number(answer.statusCode), answer.headers)),
    );
    request.pipe(onward.on('error', () => response.destroy()));
  });
  return server.on('connect', (request, client: net.Socket) => {
    const target = admit(request, new URL(`http://${request.url}`));
    client.on('error', () => {});
    if (target) join(client, target, 'HTTP/1.1 200 OK\r\n\r\n');
    else client.end('HTTP/1.1 407 Proxy Authentication Required\r\n\r\n');
  });
}

/** RFC 1928, with the login of RFC 1929. */
export function socksProxy(lead: Lead, login = '') {
  return net.createServer((client) => {
    const answer = async (bytes?: number[]): Promise<Buffer> => {
      if (bytes) client.write(Buffer.from(bytes));
      return (await once(client, 'data'))[0];
    };
    const serve = async () => {
      await answer();
      let request = await answer([5, login ? 2 : 0]);
      if (login) {
        const end = 2 + request.readUInt8(1);
        if (`${request.subarray(2, end)}:${request.subarray(end + 1)}` !== login) return client.end('\x01\x01');
        request = await answer([1, 0]);
      }
      const host = request[3] === 3 ? String(request.subarray(5, -2)) : request.subarray(4, -2).join('.');
      const target = lead(host, request.readUInt16BE(request.length - 2));
      const reply = (code: number) => Buffer.from([5, code, 0, 1, 0, 0, 0, 0, 0, 0]);
      return target ? join(client, target, reply(0)) : client.end(reply(4));
    };
    client.on('error', () => {});
    serve().catch(() => client.destroy());
  });
}
