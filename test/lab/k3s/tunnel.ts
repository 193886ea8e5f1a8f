// The API server reaches a worker's kubelet through a connection that the worker opened, and never connects to port
// 10250. k3s multiplexes many streams in one WebSocket. Here the worker keeps one spare connection to each server.
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { createServer } from 'node:http';
import { connect } from 'node:net';
import { setTimeout as delay } from 'node:timers/promises';
import { connect as connectTls } from 'node:tls';
import { checkServerIdentity } from './access.ts';
import { hostOf } from './families.ts';
import { save } from './files.ts';
import { splice } from './front.ts';
import { log } from './log.ts';

const KUBELET_PORT = 10250;
const SOCKET = '/run/k3s/egress.sock';
const portOf = (address) => Number(address.split(':').at(-1));

/**
 * Returns the file that directs the API server's connections here, and the function that accepts a worker's connection.
 */
export function serveTunnels(nodeAt) {
  const spare = new Map();
  const taken = new Map();

  async function dial(address) {
    const name = portOf(address) === KUBELET_PORT && nodeAt(hostOf(address));
    while (!spare.has(name) && Date.now() - taken.get(name) < 5000) await delay(20);
    const tunnel = spare.get(name);
    if (tunnel) {
      spare.delete(name);
      taken.set(name, Date.now());
      tunnel.write('!');
      return tunnel;
    }
    const direct = connect({ host: hostOf(address), port: portOf(address) }).on('error', () => {});
    await once(direct, 'connect', { signal: AbortSignal.timeout(10_000) });
    return direct;
  }

  const proxy = createServer().on('connect', ({ url }, client) => {
    client.on('error', () => {});
    dial(url).then(
      (target) => client.write('HTTP/1.1 200 OK\r\n\r\n', () => splice(client, target)),
      () => client.end('HTTP/1.1 502 Bad Gateway\r\n\r\n'),
    );
  });
  const connection = { proxyProtocol: 'HTTPConnect', transport: { uds: { udsName: SOCKET } } };
  const file = save(
    '/run/k3s/egress-selector-config.yaml',
    JSON.stringify({
      apiVersion: 'apiserver.k8s.io/v1beta1',
      kind: 'EgressSelectorConfiguration',
      egressSelections: [{ name: 'cluster', connection }],
    }),
  );
  rmSync(SOCKET, { force: true });
  proxy.listen(SOCKET);

  function accept(name, socket) {
    spare.get(name)?.destroy();
    spare.set(name, socket);
    const drop = () => spare.get(name) === socket && spare.delete(name) && socket.destroy();
    socket.setKeepAlive(true, 3000).on('error', drop).on('end', drop).resume();
  }
  return { file, accept };
}

/** Returns the function that updates the servers' addresses. */
export function keepTunnels(tls) {
  const running = new Set();
  let wanted = [];

  async function offer(address) {
    const socket = connectTls({ ...tls, checkServerIdentity, host: hostOf(address), port: portOf(address) });
    socket.setKeepAlive(true, 3000);
    socket.write('GET /v1-k3s/connect HTTP/1.1\r\nHost: k3s\r\nConnection: Upgrade\r\nUpgrade: tunnel\r\n\r\n');
    await new Promise((resolve, reject) => {
      socket.on('error', reject).on('close', () => reject(new Error('connection closed')));
      socket.once('data', (first) => {
        socket.pause().unshift(first.subarray(1));
        splice(socket, connect({ host: '127.0.0.1', port: KUBELET_PORT }));
        resolve();
      });
    });
  }

  async function keep(address) {
    running.add(address);
    while (wanted.includes(address)) {
      await offer(address).catch(({ message }) => {
        log.error(`Remotedialer proxy error; reconnecting to wss://${address}/v1-k3s/connect: ${message}`);
        return delay(1000);
      });
    }
    running.delete(address);
  }

  return (addresses) => {
    wanted = addresses;
    for (const address of addresses) if (!running.has(address)) keep(address);
  };
}
