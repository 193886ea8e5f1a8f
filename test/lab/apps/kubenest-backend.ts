// A stand-in for kubenest's backend and hub, which prints each request. Port 8443 serves the current API, and 8444 the
// API in the vendor's guide.
import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:https';

const [directory, apiToken, clusterId] = process.argv.slice(2);
const certificate = { key: readFileSync(`${directory}/server.key`), cert: readFileSync(`${directory}/server.crt`) };
const hub_url = 'wss://kubenest.lab.test:8443/ws/operator';
let current: string | undefined;
let status = 'pending';

function rotate() {
  const claims = [
    { alg: 'HS256' },
    { sub: clusterId, jti: randomUUID(), exp: Math.floor(Date.now() / 1000) + 30 * 86_400 },
  ];
  current = [...claims.map((part) => Buffer.from(JSON.stringify(part)).toString('base64url')), 'signature'].join('.');
  status = 'pending';
  return current;
}

const calls = {
  8443: {
    'POST /agent-credentials': () => ({
      cluster_id: clusterId,
      agent_jwt: { token: rotate(), hub_url },
      repo_credential: {
        private_key: 'line one\nline two of the key\n',
        repo_url: 'ssh://git@git.lab.test/c.git',
        branch: 'live',
      },
      operator: {
        namespace: 'kubenest-system',
        chart_ref: 'oci://ghcr.io/kubenesthq/charts/kubenest-operator-2:2.3.4',
      },
    }),
  },
  8444: {
    'GET /install-command': () => ({
      command: 'touch /tmp/the-returned-command-ran',
      cluster_id: clusterId,
      hub_url,
      token: rotate(),
      gitops_repo_url: 'https://git.lab.test/c.git',
      gitops_branch: 'main',
    }),
  },
};

for (const [port, own] of Object.entries(calls)) {
  createServer(certificate, ({ method, url = '', headers }, response) => {
    const call = `${method} ${url.replace(`/api/v1/clusters/${clusterId}`, '')}`.trim();
    const answer = { ...own, GET: () => ({ id: clusterId, status }) }[call];
    const code = headers.authorization !== `Bearer ${apiToken}` ? 401 : answer ? 200 : 404;
    console.log(`${call} ${code}`);
    response.writeHead(code).end(JSON.stringify(code === 200 ? answer() : { detail: 'Refused' }));
  })
    .on('upgrade', ({ url, headers }, socket) => {
      socket.on('error', () => {});
      const refusal = url !== '/ws/operator' ? 404 : headers.authorization !== `Bearer ${current}` && 401;
      if (refusal) return socket.end(`HTTP/1.1 ${refusal} Refused\r\nContent-Length: 0\r\n\r\n`);
      status = 'connected';
      socket.write('HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n');
    })
    .listen(Number(port), () => console.log(`listening on ${port}`));
}
