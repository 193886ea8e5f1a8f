// Real servers on loopback, with a CA of their own.
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import http from 'node:http';
import https from 'node:https';
import net from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, afterEach, beforeEach, onTestFinished, vi } from 'vitest';

const directory = mkdtempSync(join(tmpdir(), 'slipway-download-'));
const openssl = (name, ...args) =>
  execFileSync(
    'openssl',
    [
      ...'req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'.split(' '),
      ...['-keyout', `${name}.key`, '-out', `${name}.crt`, ...args],
    ],
    { cwd: directory, stdio: 'pipe' },
  );
openssl('ca', '-subj', '/O=Example Corp/CN=Example Corp Root');
openssl('other', '-subj', '/CN=Another Root');
openssl(
  'server',
  ...['-subj', '/CN=files.test', '-CA', 'ca.crt', '-CAkey', 'ca.key', '-addext', 'basicConstraints=CA:FALSE'],
  ...['-addext', 'subjectAltName=DNS:files.test,IP:127.0.0.1'],
);

export const scratch = (name) => join(directory, name);
export const caFile = scratch('ca.crt');
export const sha256 = (content) => createHash('sha256').update(content).digest('hex');

beforeEach(() => {
  for (const name of Object.keys(process.env)) if (/_proxy$/i.test(name)) vi.stubEnv(name, '');
});
afterEach(() => vi.unstubAllEnvs());
afterAll(() => rmSync(directory, { recursive: true }));

async function listen(server, scheme) {
  const sockets = new Set<net.Socket>();
  server.on('connection', (socket) => sockets.add(socket));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    for (const socket of sockets) socket.destroy();
    server.closeAllConnections?.();
    server.close();
  });
  const { port } = server.address();
  return { port, url: `${scheme}://127.0.0.1:${port}` };
}

export async function serve(handle: http.RequestListener, { tls = true } = {}) {
  const requests: http.IncomingMessage[] = [];
  const record = (request, response) => {
    requests.push(request);
    handle(request, response);
  };
  const server = tls
    ? https.createServer(
        { key: readFileSync(scratch('server.key')), cert: readFileSync(scratch('server.crt')) },
        record,
      )
    : http.createServer(record);
  return { requests, ...(await listen(server, tls ? 'https' : 'http')) };
}

/** Answers with `content` from the requested offset. `upTo` breaks the connection there, or with `hang` goes silent. */
export function sendFile(request, response, content: Buffer, { upTo = Infinity, hang = false, ranges = true } = {}) {
  const start = ranges ? Number(/^bytes=(\d+)-/.exec(request.headers.range ?? '')?.[1] ?? 0) : 0;
  if (start >= content.length) return response.writeHead(416).end();
  response.writeHead(start ? 206 : 200, { 'content-length': content.length - start });
  if (upTo >= content.length) return response.end(content.subarray(start));
  response.write(content.subarray(start, upTo), () => hang || request.socket.end());
}

/** A proxy that leads every request to one local port, and wants `login` if that is given. */
export async function serveProxy(targetPort: number, login?: string) {
  const asked: string[] = [];
  const server = net.createServer((client) => {
    client.on('error', () => {});
    client.once('data', (head) => {
      const [method, target] = String(head).split(' ');
      asked.push(`${method} ${target}`);
      if (login && !String(head).includes(`Basic ${btoa(login)}`)) {
        return client.end('HTTP/1.1 407 Proxy Authentication Required\r\ncontent-length: 0\r\n\r\n');
      }
      const upstream = net.connect(targetPort, '127.0.0.1').on('error', () => client.destroy());
      if (method === 'CONNECT') client.write('HTTP/1.1 200 OK\r\n\r\n');
      else upstream.write(head);
      client.pipe(upstream).pipe(client);
    });
  });
  return { asked, ...(await listen(server, 'http')) };
}

export function activity(signal = new AbortController().signal) {
  return { signal, progress: vi.fn(), warn: vi.fn() };
}
