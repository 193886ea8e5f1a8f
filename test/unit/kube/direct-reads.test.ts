import { execFile } from 'node:child_process';
import http from 'node:http';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { afterEach, expect, test, vi } from 'vitest';
import { DirectReads } from '../../../src/kube/direct-reads.ts';
import { listen } from '../../lab/kubeconfig-servers.ts';
import { startApi } from './api-server.ts';

const api = await startApi();
const url = new URL(`https://127.0.0.1:${api.port}/who`);
const GET = { method: 'GET', headers: {} };
const admin = { ca: api.tls.ca, cert: api.read('admin.crt'), key: api.read('admin.key') };
const urlOf = async (answer: http.RequestListener) =>
  new URL(`http://127.0.0.1:${(await listen(http.createServer(answer))).port}`);
afterEach(() => vi.unstubAllEnvs());

test('a read shows the client certificate, and uses no proxy from the environment', async () => {
  vi.stubEnv('HTTPS_PROXY', 'http://127.0.0.1:1');
  const { status, text } = await new DirectReads(admin).read(url, GET);
  expect([status, JSON.parse(text).username]).toEqual([200, 'admin']);
});

test('a read with no certificate does not reuse the connection of one that had a certificate', async () => {
  await new DirectReads(admin).read(url, GET);
  expect((await new DirectReads({ ca: admin.ca }).read(url, GET)).status).toBe(401);
});

test('a server of another authority is not trusted, even if the system trusts it or verification is off', async () => {
  const file = join(api.directoryWith({ 'ca.crt': api.tls.ca }), 'ca.crt');
  const script = `const { DirectReads } = await import('${join(import.meta.dirname, '../../../src/kube/direct-reads.ts')}');
    const read = (ca) => new DirectReads({ ca }).read(new URL('${url}'), { method: 'GET', headers: {} });
    console.log(JSON.stringify([(await read())?.status, await read(${JSON.stringify(api.read('other.crt'))})]));`;
  const env = { SSL_CERT_FILE: file, NODE_EXTRA_CA_CERTS: file, NODE_TLS_REJECT_UNAUTHORIZED: '0' };
  const { stdout } = await promisify(execFile)(process.execPath, ['--use-system-ca', '-e', script], { env });
  expect(JSON.parse(stdout)).toEqual([401, null]);
});

test.each([[['a', 'b']], [['Jos\xc3\xa9']]])(
  'a request with the groups %j is left to the other client',
  async (groups) => {
    const headers = { 'impersonate-group': groups };
    expect(await new DirectReads(admin).read(url, { ...GET, headers })).toBeUndefined();
  },
);

test('a redirect is not followed', async () => {
  const moved = await urlOf((_, response) => response.writeHead(302, { location: '/elsewhere' }).end());
  expect((await new DirectReads({}).read(moved, GET)).status).toBe(302);
});

test('after a server has not responded, every read is left to the other client', async () => {
  let asked = 0;
  const silent = await urlOf(() => void asked++);
  const reads = new DirectReads({});
  expect([await reads.read(silent, GET), await reads.read(silent, GET)]).toEqual([undefined, undefined]);
  expect(asked).toBeLessThanOrEqual(1);
});

test("the caller's own deadline is an error, and later reads still work", async () => {
  const reads = new DirectReads(admin);
  await expect(reads.read(url, { ...GET, signal: AbortSignal.abort(new Error('late')) })).rejects.toThrow('late');
  expect((await reads.read(url, GET)).status).toBe(200);
});
