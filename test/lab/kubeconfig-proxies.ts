// Runs in a lab host: `node THIS SERVER`, in a directory with the certificate of the HTTPS proxy. It prints its ports.
import { readFileSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { PROXY_LOGIN } from './kubeconfig-forms.ts';
import { httpProxy, listen, socksProxy } from './kubeconfig-servers.ts';

const api = { host: process.argv[2], port: 6443 };
const lead = (host: string, port: number) => (port === 443 ? api : { host, port });
const tls = { cert: readFileSync('proxy.crt'), key: readFileSync('proxy.key') };
const forwarder = createServer((client) => {
  const onward = connect(api).on('error', () => client.destroy());
  client
    .on('error', () => onward.destroy())
    .pipe(onward)
    .pipe(client);
});
const servers = {
  http: listen(httpProxy(lead)),
  httpLogin: listen(httpProxy(lead, { login: PROXY_LOGIN })),
  https: listen(httpProxy(lead, { tls })),
  socks: listen(socksProxy(lead)),
  socksLogin: listen(socksProxy(lead, PROXY_LOGIN)),
  ipv6: listen(forwarder, '::1'),
};
const ports = Object.entries(servers).map(async ([name, server]) => [name, (await server).port]);
process.stdout.write(`${JSON.stringify(Object.fromEntries(await Promise.all(ports)))}\n`);
