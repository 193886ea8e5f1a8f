import { execFileSync } from 'node:child_process';
import { readFileSync, writeFileSync } from 'node:fs';
import https from 'node:https';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { afterWorkingFor, lendTerminal } from '../../../src/engine/terminal.ts';
import { run } from '../../../src/host/exec.ts';
import { withKubeconfig } from '../../../src/kube/child-kubeconfig.ts';
import { Cluster } from '../../../src/kube/cluster.ts';
import { Connection } from '../../../src/kube/connection.ts';
import { PLUGIN_V1BETA1 } from '../../../src/kube/context.ts';
import { listen } from '../../lab/kubeconfig-servers.ts';
import { jwt, startApi } from './api-server.ts';

const api = await startApi();
const who = async (connection: Connection) => (await connection.json({ path: '/' })).username;

/** A kubeconfig whose plugin gives whatever status was last set, and counts its runs. */
function withPlugin(first: object) {
  const exec = { apiVersion: PLUGIN_V1BETA1, command: './plugin' };
  const plugin = '#!/bin/sh\ncd "$(dirname "$0")"; printf . >>runs; cat answer\n';
  const directory = api.directoryWith({ config: api.kubeconfig({ exec }), plugin });
  const give = (status: object) =>
    writeFileSync(join(directory, 'answer'), JSON.stringify({ apiVersion: PLUGIN_V1BETA1, status }));
  give(first);
  return {
    access: { files: [join(directory, 'config')] },
    give,
    runs: () => readFileSync(join(directory, 'runs')).length,
  };
}

/** The token that a child would get now, by the plugin in its kubeconfig. */
function childsToken(KUBECONFIG: string): string {
  const { command, args } = JSON.parse(readFileSync(KUBECONFIG.split(':')[0], 'utf8')).users[0].user.exec;
  return JSON.parse(String(execFileSync(command, args))).status.token;
}

test('a plugin runs once for every connection, request and child', async () => {
  const { access, runs } = withPlugin({ token: api.token });
  const connections = await Promise.all([Connection.open(access), Connection.open(access)]);
  expect(await Promise.all([...connections, ...connections].map(who))).toEqual(Array(4).fill('ops'));
  expect(await withKubeconfig(access, async ({ KUBECONFIG }) => childsToken(KUBECONFIG))).toBe(api.token);
  expect(runs()).toBe(1);
});

test('a token that is revoked is replaced once for all requests, and a plugin that cannot help is left alone', async () => {
  api.tokens.set('first-token', 'first').set('second-token', 'second');
  const { access, give, runs } = withPlugin({ token: 'first-token' });
  const connection = await Connection.open(access);
  expect(await who(connection)).toBe('first');
  api.tokens.delete('first-token');
  give({ token: 'second-token' });
  expect([await Promise.all([who(connection), who(connection)]), runs()]).toEqual([['second', 'second'], 2]);
  api.tokens.delete('second-token');
  for (const _ of [1, 2, 3]) await expect(who(connection)).rejects.toMatchObject({ code: 'cluster-unauthorized' });
  expect(runs()).toBe(3);
});

test('a credential that expires is renewed, also for a child that is still running', async () => {
  const expirationTimestamp = new Date(Date.now() + 600_000).toISOString();
  const { access, give } = withPlugin({ token: api.token, expirationTimestamp });
  const connection = await Connection.open(access);
  expect(await who(connection)).toBe('ops');
  give({ token: 'later-token', clientCertificateData: api.read('admin.crt'), clientKeyData: api.read('admin.key') });
  onTestFinished(() => void vi.useRealTimers());
  await withKubeconfig(access, async ({ KUBECONFIG }) => {
    expect(childsToken(KUBECONFIG)).toBe(api.token);
    vi.setSystemTime(expirationTimestamp);
    await vi.waitUntil(() => childsToken(KUBECONFIG) === 'later-token', { timeout: 20_000, interval: 300 });
  });
  expect(await who(connection)).toBe('admin');
});

test('a token file that is rotated is read again', async () => {
  const directory = api.directoryWith({ config: api.kubeconfig({ tokenFile: 'token' }), token: 'old-token' });
  const connection = await Connection.open({ files: [join(directory, 'config')] });
  writeFileSync(join(directory, 'token'), api.token);
  expect(await who(connection)).toBe('ops');
});

test.for(['\ufeffTOKEN\r\n', ' "TOKEN" \n'])('a token file may contain %j', async (written) => {
  const files = { config: api.kubeconfig({ tokenFile: 'token' }), token: written.replace('TOKEN', api.token) };
  expect(await who(await Connection.open({ files: [join(api.directoryWith(files), 'config')] }))).toBe('ops');
});

/** A kubeconfig whose ID token has expired, and a provider that takes each refresh token once. */
async function withProvider() {
  const spent: string[] = [];
  const provider = await listen(
    https.createServer(api.tls, async (request, response) => {
      if (request.url !== '/token') return response.end(JSON.stringify({ token_endpoint: `${issuer}/token` }));
      const form = new URLSearchParams(await text(request));
      if (form.get('client_id') !== 'shop' || form.get('refresh_token') !== `refresh-${spent.length}`)
        return response.writeHead(400).end();
      spent.push(form.get('refresh_token'));
      response.end(JSON.stringify({ id_token: api.token, refresh_token: `refresh-${spent.length}` }));
    }),
  );
  const issuer = `https://127.0.0.1:${provider.port}`;
  const config = { 'idp-issuer-url': issuer, 'idp-certificate-authority': 'ca', 'client-id': 'shop' };
  const holding = (refresh: string, id = jwt({ exp: 1 })) =>
    api.kubeconfig({
      'auth-provider': { name: 'oidc', config: { ...config, 'id-token': id, 'refresh-token': refresh } },
    });
  const file = join(api.directoryWith({ config: holding('refresh-0'), ca: api.tls.ca }), 'config');
  return { issuer, file, holding, spent, open: () => Connection.open({ files: [file] }) };
}

describe('an expired OIDC token', () => {
  test('is renewed, and the kubeconfig gets the refresh token that replaces the spent one', async () => {
    const { file, holding, open } = await withProvider();
    expect(await who(await open())).toBe('ops');
    expect(JSON.parse(readFileSync(file, 'utf8'))).toEqual(JSON.parse(holding('refresh-1', api.token)));
  });

  test('is renewed once for all connections, with the refresh token that kubectl has written since', async () => {
    const { file, holding, spent, open } = await withProvider();
    const connections = [await open(), await open()];
    spent.push('by kubectl');
    writeFileSync(file, holding('refresh-2'));
    onTestFinished(() => void vi.useRealTimers());
    vi.setSystemTime(Date.now() + 7_200_000);
    expect(await Promise.all(connections.map(who))).toEqual(['ops', 'ops']);
    expect(spent).toEqual(['refresh-0', 'by kubectl', 'refresh-2']);
  });

  test('keeps its refresh token where the new one could not be saved', async () => {
    const { file, holding, spent, open } = await withProvider();
    writeFileSync(file, `${holding('refresh-0')}\n---\nusers: []\n`);
    await expect(open()).rejects.toThrow('a second document');
    expect(spent).toEqual([]);
  });

  test('that the provider does not renew is named', async () => {
    const { issuer, file, holding, open } = await withProvider();
    writeFileSync(file, holding('revoked'));
    await expect(open()).rejects.toThrow(`${issuer} did not renew it`);
  });
});

test("Helm's own variables lead no child to another cluster", async () => {
  vi.stubEnv('HELM_KUBEAPISERVER', 'https://production.test');
  onTestFinished(() => void vi.unstubAllEnvs());
  const { access } = withPlugin({ token: api.token });
  expect(await withKubeconfig(access, (env) => run(['sh', '-c', 'echo "$HELM_KUBEAPISERVER"'], { env }))).toBe('\n');
});

test.for([200, 404])('a web server that responds with %i is not mistaken for a cluster', async (status) => {
  const { port } = await listen(https.createServer(api.tls, (_, response) => response.writeHead(status).end('<html>')));
  const config = api.kubeconfig({ token: api.token }, { server: `https://127.0.0.1:${port}/dashboard` });
  const cluster = new Cluster('existing', { files: [join(api.directoryWith({ config }), 'config')] }, {});
  const message = expect.stringContaining(`${port}/dashboard`);
  await expect(cluster.uid()).rejects.toMatchObject({ code: 'cluster-unreachable', message });
});

test("as in Go, any certificate of the bundle is trusted, also the server's own", async () => {
  const config = api.kubeconfig({ token: api.token }, { 'certificate-authority-data': btoa(api.tls.cert) });
  expect(await who(await Connection.open({ files: [join(api.directoryWith({ config }), 'config')] }))).toBe('ops');
});

test("a server's expired certificate is named", async () => {
  const { port } = await listen(https.createServer({ cert: api.read('expired.crt'), key: api.read('admin.key') }));
  const config = api.kubeconfig({}, { server: `https://127.0.0.1:${port}` });
  const connection = await Connection.open({ files: [join(api.directoryWith({ config }), 'config')] });
  await expect(who(connection)).rejects.toThrow('presents a certificate that has expired');
});

test('a deadline is paused while a child has the terminal', async () => {
  const events: string[] = [];
  const expired = new Promise((resolve) => afterWorkingFor(50, () => resolve(events.push('expired'))));
  await lendTerminal(() => new Promise((resolve) => setTimeout(() => resolve(events.push('answered')), 200)));
  await expired;
  expect(events).toEqual(['answered', 'expired']);
});
