// k3s's own endpoints on the API port, with their authorization rules.
import { unless } from '../provisioner/kube.ts';
import { BOOTSTRAP_TOKEN } from './access.ts';
import { hostPort } from './families.ts';
import { log } from './log.ts';
import { issueClient, issueServing, readTls, sha256 } from './pki.ts';
import { toWire } from './settings.ts';

export const SECRETS = '/api/v1/namespaces/kube-system/secrets';
export const passwordSecret = (name) => `${name}.node-password.k3s`;
export const decode = ({ data = {} }) =>
  Object.fromEntries(Object.entries(data).map(([key, value]) => [key, Buffer.from(value, 'base64').toString()]));

const refuse = (code, message) => {
  throw Object.assign(new Error(message), { code });
};

export async function ensureNodePassword(kube, name, password) {
  const hash = sha256(password);
  const secret = { metadata: { name: passwordSecret(name) }, immutable: true, stringData: { hash } };
  await kube.create(SECRETS, { ...secret, type: 'k3s.cattle.io/node-password' }).catch(unless(409));
  if (decode(await kube.get(`${SECRETS}/${passwordSecret(name)}`)).hash === hash) return;
  refuse(403, `unable to verify password for node ${name}: hash does not match`);
}

async function isLiveBootstrapToken(kube, token) {
  const [, id, secret] = token.match(BOOTSTRAP_TOKEN) ?? [];
  const stored = id && (await kube.find(`${SECRETS}/bootstrap-token-${id}`));
  if (stored?.type !== 'bootstrap.kubernetes.io/token') return false;
  const fields = decode(stored);
  return (
    fields['token-id'] === id &&
    fields['token-secret'] === secret &&
    fields['usage-bootstrap-authentication'] === 'true' &&
    (!fields.expiration || Date.parse(fields.expiration) > Date.now())
  );
}

/** A password comes first, then a client certificate, then a bearer token. */
async function authenticate(server, request, certificate) {
  const [scheme, credentials = ''] = request.headers.authorization?.split(' ') ?? [];
  if (scheme === 'Basic') {
    const [, user, password] = atob(credentials).match(/^([^:]*):(.*)$/s) ?? [];
    if (password && server.passwords[user] === password) return { role: user };
  }
  if (certificate?.groups.includes('system:nodes')) return { role: 'node', node: certificate.user.split(':')[2] };
  if (certificate) return { role: 'other' };
  if (!scheme) return { role: 'anonymous' };
  // Only the API server can verify a bootstrap token, so even a valid token is refused until it is ready.
  if (scheme === 'Bearer' && server.ready && (await isLiveBootstrapToken(server.kube, credentials)))
    return { role: 'node' };
  refuse(401, 'not authorized');
}

async function admitNode(server, { headers }, caller) {
  const [name, password] = [headers['k3s-node-name']?.toLowerCase(), headers['k3s-node-password']];
  if (!name || !password) refuse(400, `node ${name ? 'password' : 'name'} not set`);
  if (!server.ready) refuse(503, 'runtime core not ready');
  if (caller.node && caller.node !== name) refuse(400, 'header node name does not match auth node name');
  if (caller.node && !(await server.kube.find(`/api/v1/nodes/${name}`))) {
    refuse(401, `unable to verify node identity: nodes "${name}" not found`);
  }
  await ensureNodePassword(server.kube, name, password);
  return name;
}

/** The certificates that a node uses, by the name of their endpoint. */
export const nodeCertificates = (config) => ({
  'serving-kubelet': (name, addresses) => issueServing(config, name, [name, ...addresses]),
  'client-kubelet': (name) => issueClient(config, `system:node:${name}`, 'system:nodes'),
  'client-kube-proxy': () => issueClient(config, 'system:kube-proxy'),
  'client-k3s-controller': () => issueClient(config, 'system:k3s-controller'),
});

function routes(server) {
  const { config, settings } = server;
  const certificates = Object.entries(nodeCertificates(config)).map(([kind, issue]) => [
    `${kind}.crt`,
    async (request, caller) => {
      const name = kind.endsWith('-kubelet') && (await admitNode(server, request, caller));
      const { cert, key } = issue(name, request.headers['k3s-node-ip']?.split(',') ?? []);
      return cert + key;
    },
  ]);
  return {
    node: {
      ...Object.fromEntries(certificates),
      readyz: () => (server.ready ? 'ok' : refuse(503, 'runtime core not ready')),
      config: () => toWire(settings),
      apiservers: () => server.addresses,
      'client-ca.crt': () => readTls(config, 'client-ca.crt'),
      'server-ca.crt': () => readTls(config, 'server-ca.crt'),
    },
    server: {
      'encrypt/status': () => ({}),
      'server-bootstrap': () =>
        server.usesEtcd
          ? { files: server.authorities, settings, etcd: `http://${hostPort(server.node.ip, 2379)}` }
          : refuse(400, 'etcd disabled'),
    },
  };
}

async function answer(server, path, request, certificate) {
  if (path === '/ping') return 'pong';
  if (path === '/cacerts') return readTls(server.config, 'server-ca.crt');
  const name = path.slice('/v1-k3s/'.length);
  const [role, handlers] = Object.entries(routes(server)).find(([, all]) => Object.hasOwn(all, name)) ?? [];
  if (!role) refuse(404, 'page not found');
  const caller = await authenticate(server, request, certificate);
  if (caller.role !== role) refuse(403, 'forbidden');
  return handlers[name](request, caller);
}

export function sendStatus(response, code, message) {
  const reason = { 400: 'BadRequest', 401: 'Unauthorized', 403: 'Forbidden', 404: 'NotFound' }[code];
  const status = { kind: 'Status', apiVersion: 'v1', metadata: {}, status: 'Failure', message, code };
  response.writeHead(code, { 'content-type': 'application/json' });
  response.end(JSON.stringify({ ...status, reason: reason ?? 'ServiceUnavailable' }));
}

/** Returns false for a path that belongs to Kubernetes. */
export function serveSupervisor(server, request, response, certificate) {
  const [path] = request.url.split('?');
  if (!/^\/(ping$|cacerts$|v1-k3s\/)/.test(path)) return false;
  answer(server, path, request, certificate).then(
    (body) => {
      const plain = typeof body === 'string';
      response.setHeader('content-type', plain ? 'text/plain' : 'application/json');
      response.end(plain ? body : JSON.stringify(body));
    },
    ({ code, message }) => {
      const status = Number.isInteger(code) ? code : 503;
      log.error(`Sending HTTP/1.1 ${status} response to ${request.socket.remoteAddress}: ${message}`);
      sendStatus(response, status, message);
    },
  );
  return true;
}
