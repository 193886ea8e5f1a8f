import { execFile } from 'node:child_process';
import { readFileSync, writeFileSync } from 'node:fs';
import { text } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { describe, expect, test, vi } from 'vitest';
import { chunksOf, httpRequest, httpStream } from '../../../src/download/http.ts';
import { resolveK3sVersion } from '../../../src/download/k3s.ts';
import { PINNED } from '../../../src/download/versions.ts';
import { caFile, scratch, serve, serveProxy } from './servers.ts';

const hello = (_, response) => response.end('hello');
const get = (url, settings = { caFile }) => httpRequest(url, {}, settings);

test('data that arrived before a connection broke is delivered, however late it is read', async () => {
  const server = await serve((_, response) =>
    response.writeHead(200, { 'content-length': 2000 }).write('x'.repeat(1000), () => response.socket.end()),
  );
  const { body } = await httpStream(server.url, {}, { caFile });
  await new Promise((resolve) => (body.errored ? resolve() : body.on('error', resolve)));
  const chunks = [];
  const reading = async () => {
    for await (const chunk of chunksOf(body, server.url)) chunks.push(chunk);
  };
  await expect(reading()).rejects.toMatchObject({ code: 'download-unreachable' });
  expect(Buffer.concat(chunks)).toHaveLength(1000);
});

describe('trust', () => {
  test('an unknown issuer is refused and shown, even with NODE_TLS_REJECT_UNAUTHORIZED=0', async () => {
    vi.stubEnv('NODE_TLS_REJECT_UNAUTHORIZED', '0');
    const server = await serve(hello);
    await expect(get(server.url, {})).rejects.toMatchObject({
      code: 'certificate-untrusted',
      evidence: expect.stringContaining('CN=Example Corp Root'),
    });
    expect(server.requests).toEqual([]);
  });

  test('a CA file works with a BOM, CRLF and other certificates in it', async () => {
    const both = [scratch('other.crt'), caFile].map((file) => readFileSync(file, 'utf8')).join('# next\n');
    writeFileSync(scratch('saved.pem'), `\uFEFF${both.replaceAll('\n', '\r\n')}`);
    expect((await get((await serve(hello)).url, { caFile: scratch('saved.pem') })).text).toBe('hello');
  });

  test.each(['SSL_CERT_FILE', 'NODE_EXTRA_CA_CERTS'])('a CA file adds to the roots of %s', async (variable) => {
    const { url } = await serve(hello);
    const program = `import { chunksOf, httpClient, httpRequest } from './src/download/http.ts';
      console.log((await httpRequest('${url}', {}, { caFile: '${scratch('other.crt')}' })).text); process.exit()`;
    const env = { ...process.env, [variable]: caFile };
    const { stdout } = await promisify(execFile)('node_modules/.bin/bun', ['--use-system-ca', '-e', program], { env });
    expect(stdout).toBe('hello\n');
  });

  test('a key or a truncated certificate is a usage error', async () => {
    const { url } = await serve(hello);
    writeFileSync(scratch('cut.pem'), readFileSync(caFile, 'utf8').replace(/\n.*\n/, '\n'));
    for (const file of ['ca.key', 'cut.pem']) {
      await expect(get(url, { caFile: scratch(file) })).rejects.toMatchObject({
        code: 'ca-file-invalid',
        exitCode: 64,
      });
    }
  });
});

describe('through a proxy', () => {
  test('https is tunnelled with the login, and the name and issuer are still checked', async () => {
    const server = await serve(hello);
    const proxy = await serveProxy(server.port, 'ana:p@ssword');
    vi.stubEnv('https_proxy', `http://ana:p%40ssword@127.0.0.1:${proxy.port}`);
    expect((await get('https://files.test/a')).text).toBe('hello');
    expect(proxy.asked).toEqual(['CONNECT files.test:443']);
    expect(server.requests[0].headers['proxy-authorization']).toBeUndefined();
    await expect(get('https://wrong.test/a')).rejects.toMatchObject({ code: 'certificate-untrusted' });
    await expect(get('https://files.test/a', {})).rejects.toMatchObject({
      evidence: expect.stringContaining('Example Corp Root'),
    });
  });

  test('plain http is forwarded with the login, and loopback goes direct', async () => {
    const server = await serve(hello, { tls: false });
    const proxy = await serveProxy(server.port, 'ana:password');
    vi.stubEnv('HTTP_PROXY', `ana:password@127.0.0.1:${proxy.port}`);
    expect((await get('http://files.test/a')).text).toBe('hello');
    expect((await get(server.url)).text).toBe('hello');
    expect(proxy.asked).toEqual(['GET http://files.test/a']);
  });

  test.each(['https', 'http'])('a wrong password is named as the cause, for %s', async (scheme) => {
    const proxy = await serveProxy((await serve(hello)).port, 'ana:right');
    vi.stubEnv(`${scheme}_proxy`, `http://ana:mistaken@127.0.0.1:${proxy.port}`);
    await expect(get(`${scheme}://files.test`)).rejects.toMatchObject({
      code: 'proxy-refused',
      fix: expect.stringContaining('password'),
    });
  });
});

describe('requests', () => {
  const redirectTo = (location) => serve((_, response) => response.writeHead(302, { location }).end());

  test('carry their method, headers and body, and return any status', async () => {
    const { url } = await serve(async (request, response) =>
      response.writeHead(409).end(`${request.method} ${request.headers['x-key']} ${await text(request)}`),
    );
    const response = await httpRequest(url, { method: 'POST', headers: { 'x-key': 'k' }, body: 'b' }, { caFile });
    expect(response).toMatchObject({ status: 409, text: 'POST k b' });
  });

  test('send no credentials when redirected to another server', async () => {
    const target = await serve(hello);
    const { url } = await redirectTo(target.url);
    const headers = { authorization: 'Bearer x', range: 'bytes=1-' };
    expect((await httpRequest(url, { headers }, { caFile })).text).toBe('hello');
    expect(target.requests[0].headers.authorization).toBeUndefined();
    expect(target.requests[0].headers.range).toBe('bytes=1-');
  });

  test('refuse a redirect loop, and one from https to http', async () => {
    const plain = await serve(hello, { tls: false });
    for (const location of ['/again', plain.url]) {
      await expect(get((await redirectTo(location)).url)).rejects.toMatchObject({ code: 'download-refused' });
    }
    expect(plain.requests).toEqual([]);
  });

  test('stop with their signal', async () => {
    const stop = new AbortController();
    const { url } = await serve(() => stop.abort(new Error('stopped')));
    await expect(httpRequest(url, {}, { caFile }, stop.signal)).rejects.toThrow('stopped');
  });
});

describe('k3s versions, and a channel service that is down', () => {
  const tag = 'https://github.com/k3s-io/k3s/releases/tag';
  const channel = async (status, location?) => {
    const server = await serve((_, response) => response.writeHead(status, location && { location }).end('stable'));
    return {
      ...server,
      resolve: (requested, installed?) =>
        resolveK3sVersion(requested, { caFile, mirror: server.url }, undefined, installed),
    };
  };

  test('full versions cause no request', async () => {
    const { resolve, requests } = await channel(503);
    expect(await resolve('v1.33.4')).toBe('v1.33.4+k3s1');
    expect(await resolve('v1.33.4+k3s2')).toBe('v1.33.4+k3s2');
    expect(await resolve('v1.33.4', 'v1.33.4+k3s3')).toBe('v1.33.4+k3s3');
    expect(requests).toEqual([]);
  });

  test('a minor is its newest release, and else the installed or the pinned one', async () => {
    const { resolve } = await channel(302, `${tag}/v1.34.12%2Bk3s1`);
    expect(await resolve('v1.34')).toBe('v1.34.12+k3s1');
    expect(await resolve('v1.34', 'v1.34.8+k3s1')).toBe('v1.34.12+k3s1');
    expect(await resolve('v1.34', 'v1.34.13+k3s1')).toBe('v1.34.13+k3s1');
    const down = await channel(503);
    expect(await down.resolve(PINNED.k3s.replace(/\.\d+\+.*/, ''))).toBe(PINNED.k3s);
    expect(await down.resolve('v1.34', 'v1.34.8+k3s1')).toBe('v1.34.8+k3s1');
  });

  test('a channel responds with a redirect, which is not followed', async () => {
    const { resolve, requests } = await channel(302, `${tag}/v1.31.9%2Bk3s1`);
    expect(await resolve('stable')).toBe('v1.31.9+k3s1');
    expect(requests.map(({ url }) => url)).toEqual(['/update.k3s.io/v1-release/channels/stable']);
    await expect(resolve('v1.3')).rejects.toMatchObject({ code: 'k3s-channel-failed' });
  });

  test.each([[503], [200], [302, `${tag}/stable`]])('an answer of %s with no version is refused', async (...answer) => {
    await expect((await channel(...answer)).resolve('stable')).rejects.toMatchObject({ code: 'k3s-channel-failed' });
  });
});
