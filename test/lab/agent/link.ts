import { readFileSync } from 'node:fs';
import WebSocket from 'ws';
import type { Config } from './config.ts';

type NetworkError = Error & { code?: string; hostname?: string; address?: string; port?: number };

/** Returns Go's error message for the same failure. */
function inGoWords({ code = '', message, hostname, address, port }: NetworkError) {
  if (code === 'ENOTFOUND' || code === 'EAI_AGAIN') return `dial tcp: lookup ${hostname}: no such host`;
  if (/CERT|SIGNATURE/.test(code)) {
    const why = code.includes('ALTNAME')
      ? 'certificate is not valid for this name'
      : 'certificate signed by unknown authority';
    return `tls: failed to verify certificate: x509: ${why}`;
  }
  const why = {
    ECONNREFUSED: 'connection refused',
    ENETUNREACH: 'network is unreachable',
    EHOSTUNREACH: 'no route to host',
  }[code];
  if (why) return `dial tcp ${address}:${port}: connect: ${why}`;
  return message.includes('timed out') ? 'dial tcp: i/o timeout' : message;
}

/** Opens a WebSocket to the API, or to the gateway. Like the real one, it ignores proxy variables and any path in the API's URL. */
export function dial({ apiUrl, token, caFile, skipVerify }: Config, gateway?: string) {
  return new Promise<WebSocket>((resolve, reject) => {
    const { protocol, host } = new URL(apiUrl);
    const api = `${protocol === 'https:' ? 'wss' : 'ws'}://${host}/api/v1/clusters/agent/ws`;
    const failed = `failed to connect to ${gateway ? 'gateway' : 'WebSocket'}`;
    const link = new WebSocket(gateway ?? api, {
      headers: { authorization: `Bearer ${token}` },
      ca: caFile ? readFileSync(caFile) : undefined,
      rejectUnauthorized: !skipVerify,
      handshakeTimeout: 10_000,
    });
    link.on('open', () => resolve(link));
    link.on('error', (error) => reject(new Error(`${failed}: ${inGoWords(error)}`)));
    link.on('unexpected-response', (_, { statusCode }) => {
      reject(new Error(`${failed} (status ${statusCode}): websocket: bad handshake`));
      link.terminate();
    });
  });
}

export function send(link: WebSocket, type: string, payload: object, request_id?: string) {
  link.send(JSON.stringify({ type, request_id, payload, timestamp: new Date().toISOString() }));
}
