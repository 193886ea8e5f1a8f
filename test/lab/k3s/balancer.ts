// An agent reaches its servers through this loopback port, which switches to the next server when one is unreachable.
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { listen } from './children.ts';
import { readIfThere, save } from './files.ts';
import { splice } from './front.ts';

async function dial(address) {
  const { hostname, port } = new URL(`https://${address}`);
  const socket = connect({ host: hostname.replace(/[[\]]/g, ''), port: port || 443 });
  try {
    await once(socket, 'connect', { signal: AbortSignal.timeout(3000) });
    return socket;
  } catch {
    socket.on('error', () => {}).destroy();
  }
}

export async function startBalancer({ flags, data }) {
  const file = join(data, 'agent/etc/k3s-agent-load-balancer.json');
  const remembered = JSON.parse(readIfThere(file) ?? '{}');
  const given = new URL(flags.server).host;
  let known = remembered.ServerURL === flags.server ? remembered.ServerAddresses : [];
  let current = given;

  const balancer = createServer(async (client) => {
    client.on('error', () => {});
    for (const address of new Set([current, ...known, given])) {
      const server = await dial(address);
      if (!server) continue;
      current = address;
      return client.destroyed ? server.destroy() : splice(client, server);
    }
    client.destroy();
  });
  const port = Number(flags['lb-server-port'] ?? 6444);
  await listen(balancer, port, '127.0.0.1');

  function learn(addresses) {
    if (!addresses.length || addresses.join() === known.join()) return;
    known = addresses;
    save(file, JSON.stringify({ ServerURL: flags.server, ServerAddresses: known }));
  }
  return { url: `https://127.0.0.1:${port}`, learn };
}
