import http from 'node:http';
import { join } from 'node:path';
import { afterEach, expect, test, vi } from 'vitest';
import { withEvidence } from '../../../src/engine/errors.ts';
import { Connection } from '../../../src/kube/connection.ts';
import { kubeconfigForms, PROXY_LOGIN } from '../../lab/kubeconfig-forms.ts';
import { httpProxy, listen, socksProxy } from '../../lab/kubeconfig-servers.ts';
import { startApi } from './api-server.ts';

const api = await startApi();
const lead = (_: string, port: number) => ({ host: '127.0.0.1', port: port === 443 ? api.port : port });
const plain = (prefix: string) =>
  http.createServer(({ url, headers }, response) =>
    response.end(JSON.stringify({ username: url === `${prefix}/who` && !headers.authorization && 'admin' })),
  );
const servers = {
  http: listen(httpProxy(lead)),
  httpLogin: listen(httpProxy(lead, { login: PROXY_LOGIN })),
  https: listen(httpProxy(lead, { tls: api.tls })),
  socks: listen(socksProxy(lead)),
  socksLogin: listen(socksProxy(lead, PROXY_LOGIN)),
  plain: listen(plain('')),
  prefixed: listen(plain('/k8s/clusters/c-1')),
  ipv6: api.serve('::1').catch(() => ({ port: 0 })),
  alias: api.serve('127.0.0.2').catch(() => ({ port: 0 })),
  closed: listen(http.createServer()).then((server) => server.close()),
};
const ports = {};
for (const [name, server] of Object.entries(servers)) ports[name] = (await server).port;

const forms = kubeconfigForms({
  ...{ address: '127.0.0.1', port: api.port, name: 'localhost', hidden: '192.0.2.1', ports, token: api.token },
  alias: `127.0.0.2:${ports.alias}`,
  ...{ ca: api.tls.ca, otherCa: api.read('other.crt'), expiredCert: api.read('expired.crt') },
  ...{ cert: api.read('admin.crt'), key: api.read('admin.key') },
});
afterEach(() => vi.unstubAllEnvs());

test.for(forms)('$title', async ({ files, list, env, who, says }, { skip }) => {
  skip(/(\]|127\.0\.0\.2):0\b/.test(files['k/config']), 'This machine lacks that loopback address');
  for (const name of ['HTTP_PROXY', 'HTTPS_PROXY', 'NO_PROXY'].flatMap((each) => [each, each.toLowerCase()]))
    vi.stubEnv(name, env?.[name]);
  const directory = api.directoryWith(files);
  const outcome = await Connection.open({ files: list.map((file) => join(directory, file)) })
    .then((connection) => connection.json({ path: '/who' }))
    .then(
      ({ username }) => username,
      (error) => `${withEvidence(error)} ${error.fix}`,
    );
  expect(outcome).toEqual(who ?? expect.stringMatching(says));
});
