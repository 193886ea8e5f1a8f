// The API port. It serves k3s's endpoints, and forwards everything else to the real API server on loopback.
import { Agent, createServer as createHttpsServer, request as httpsRequest } from 'node:https';
import { connect, createServer } from 'node:net';
import { connect as connectTls } from 'node:tls';
import { listen } from './children.ts';
import { issueClient, keptPair, readTls } from './pki.ts';
import { sendStatus, serveSupervisor } from './supervisor.ts';

/**
 * Nodes request this TLS name, and their connections are forwarded without decryption. That keeps HTTP/2 and saves CPU.
 */
export const DIRECT_NAME = 'kubernetes.default';

export function splice(one, other) {
  for (const [from, to] of [
    [one, other],
    [other, one],
  ]) {
    from.setNoDelay(true).setKeepAlive(true, 3000);
    from.on('error', () => to.destroy()).on('close', () => to.destroySoon());
    from.pipe(to);
  }
}

function certificateOf({ socket }) {
  // A resumed TLS session is reported as authorized even if it began without a certificate.
  const subject = socket.authorized && socket.getPeerCertificate()?.subject;
  return subject ? { user: subject.CN, groups: [subject.O ?? []].flat() } : undefined;
}

/** TLS is terminated here, so the client certificate's identity is sent to the API server in front-proxy headers. */
function forwardedHeaders(request) {
  const headers = Object.fromEntries(Object.entries(request.headers).filter(([name]) => !name.startsWith('x-remote-')));
  for (const name of Object.keys(headers).filter(
    (key) => key.startsWith('impersonate-') || key.startsWith('x-stream-'),
  )) {
    headers[name] = request.headersDistinct[name];
  }
  const certificate = certificateOf(request);
  return certificate
    ? { ...headers, 'x-remote-user': certificate.user, 'x-remote-group': certificate.groups }
    : headers;
}

export async function startFront(server, serving) {
  const { config, settings } = server;
  const backend = { host: '127.0.0.1', port: settings.HTTPSPort + 1, servername: 'localhost' };
  const ca = readTls(config, 'server-ca.crt');
  const issueProxy = () => issueClient(config, 'system:auth-proxy', undefined, 'request-header');
  const asProxy = { ca, ...keptPair(config, 'client-auth-proxy', 'request-header', issueProxy) };
  const agents = { proxy: new Agent({ keepAlive: true, ...asProxy }), plain: new Agent({ keepAlive: true, ca }) };

  const options = { ...serving, ca: readTls(config, 'client-ca.crt'), requestCert: true, rejectUnauthorized: false };
  const https = createHttpsServer({ ...options, requestTimeout: 0, keepAliveTimeout: 0 }, (request, response) => {
    if (serveSupervisor(server, request, response, certificateOf(request))) return;
    if (!server.ready) return sendStatus(response, 503, 'apiserver not ready');
    const { connection: _connection, ...headers } = forwardedHeaders(request);
    const agent = certificateOf(request) ? agents.proxy : agents.plain;
    const outgoing = httpsRequest(
      { ...backend, agent, headers, method: request.method, path: request.url },
      (reply) => {
        response.writeHead(reply.statusCode, reply.rawHeaders).flushHeaders();
        reply.on('error', () => response.destroy()).pipe(response);
      },
    );
    outgoing.on('error', () => response.destroy());
    response.on('close', () => response.writableFinished || outgoing.destroy());
    request.pipe(outgoing);
  });

  https.on('upgrade', (request, socket, head) => {
    if (request.url === '/v1-k3s/connect') {
      const [, name] = certificateOf(request)?.user.split('system:node:') ?? [];
      return name && server.tunnels ? server.tunnels.accept(name, socket) : socket.destroy();
    }
    const upstream = connectTls({ ...backend, ...(certificateOf(request) ? asProxy : { ca }) });
    const lines = Object.entries(forwardedHeaders(request)).flatMap(([name, values]) =>
      [values].flat().map((value) => `${name}: ${value}\r\n`),
    );
    upstream.write(`${request.method} ${request.url} HTTP/1.1\r\n${lines.join('')}\r\n`);
    upstream.write(head);
    splice(socket, upstream);
  });

  const tcp = createServer({ noDelay: true }, (socket) => {
    socket.on('error', () => {});
    socket.once('data', (hello) => {
      socket.pause().unshift(hello);
      if (hello.includes(DIRECT_NAME)) splice(socket, connect(backend));
      else https.emit('connection', socket);
    });
  });
  await listen(tcp, settings.HTTPSPort, config.flags['bind-address']);
}
