// The lab's services, in one process on the bridge. Tests call their methods through a socket: see client.ts.
import { readFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { addresses } from './addresses.ts';
import { Dns } from './dns.ts';
import { FileSite } from './files.ts';
import { PipeOps } from './pipeops.ts';
import { ForwardProxy } from './proxy.ts';
import { Releases } from './releases.ts';

const { certificates, socket, token, release } = JSON.parse(process.argv[2]);
const certificate = {
  key: readFileSync(join(certificates, 'server.key')),
  cert: readFileSync(join(certificates, 'server.crt')),
};
const dns = new Dns();
const services = {
  dns,
  proxy: new ForwardProxy(dns),
  mirror: new FileSite(addresses.mirror, certificate),
  releases: new Releases(certificate, release),
  pipeops: new PipeOps(certificate, [token]),
};
await Promise.all(Object.values(services).map((service) => service.start()));

// One malformed packet must not stop the other services.
process.on('uncaughtException', console.error);

createServer((caller) => {
  createInterface(caller).once('line', async (line) => {
    const { service, method, args } = JSON.parse(line);
    try {
      caller.end(JSON.stringify({ value: await services[service][method](...args) }));
    } catch (error) {
      caller.end(JSON.stringify({ error: `${service}.${method}: ${error}` }));
    }
  });
}).listen(socket);
