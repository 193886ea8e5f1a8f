// The client's side of joining: tokens, the CA check, and requests to a server.
import { X509Certificate } from 'node:crypto';
import { request } from 'node:https';
import { isIPv6 } from 'node:net';
import { text } from 'node:stream/consumers';
import tls from 'node:tls';
import { sha256 } from './pki.ts';

export const BOOTSTRAP_TOKEN = /^([a-z0-9]{6})\.([a-z0-9]{16})$/;

export function parseToken(token) {
  if (!token) throw new Error('token must not be empty');
  if (!token.startsWith('K10')) return BOOTSTRAP_TOKEN.test(token) ? { bearer: token } : { password: token };
  const [, hash, rest] = token.slice(3).match(/^(?:(.*?)::)?(.*)$/s);
  if (hash && hash.length !== 64) throw new Error('invalid token CA hash length');
  if (BOOTSTRAP_TOKEN.test(rest)) return { hash, bearer: rest };
  const [, password] = rest.match(/^[^:]*:(.+)$/s) ?? [];
  if (!password) throw new Error('invalid token format');
  return { hash, password };
}

export const authorization = ({ bearer, password }, user) =>
  bearer ? `Bearer ${bearer}` : `Basic ${Buffer.from(`${user}:${password}`).toString('base64')}`;

/** Some releases of Node look for an IPv6 address among a certificate's host names. */
export const checkServerIdentity = (host, shown) =>
  isIPv6(host) && new X509Certificate(shown.raw).checkIP(host) ? undefined : tls.checkServerIdentity(host, shown);

export async function get(url, options) {
  const response = await new Promise((resolve, reject) => {
    request(url, { agent: false, checkServerIdentity, signal: AbortSignal.timeout(10_000), ...options }, resolve)
      .on('error', (error) => {
        const reasons = {
          ABORT_ERR: 'context deadline exceeded (Client.Timeout exceeded while awaiting headers)',
          ECONNRESET: 'read: connection reset by peer',
          ECONNREFUSED: 'connect: connection refused',
        };
        reject(new Error(`Get "${url}": ${reasons[error.code] ?? error.message}`));
      })
      .end();
  });
  const body = await text(response);
  if (response.statusCode === 200) return body;
  const status = response.statusCode;
  throw Object.assign(new Error(`${url}: ${status} ${response.statusMessage}`), { status, body });
}

/** Returns the server's CA if it matches the token's hash. */
export async function trustedCa(server, { hash }) {
  const ca = await get(`${server}/cacerts`, { rejectUnauthorized: false }).catch((error) => {
    throw new Error(`failed to get CA certs: ${error.message}`);
  });
  await get(`${server}/cacerts`, { ca }).catch((error) => {
    throw new Error(`CA cert validation failed: ${error.message}`);
  });
  if (hash && hash !== sha256(ca)) {
    throw new Error(`token CA hash does not match the Cluster CA certificate hash: ${hash} != ${sha256(ca)}`);
  }
  return ca;
}
