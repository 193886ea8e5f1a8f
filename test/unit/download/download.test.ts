import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { existsSync, mkdirSync, readFileSync, rmSync, statSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { create } from 'tar';
import { beforeEach, describe, expect, test, vi } from 'vitest';
import { cachePath } from '../../../src/download/cache.ts';
import { download, fetchText, seedCache } from '../../../src/download/download.ts';
import { downloadImages, k3sArtifacts } from '../../../src/download/k3s.ts';
import { ensureTool, findTool, toolArtifact } from '../../../src/download/tools.ts';
import { activity, caFile, scratch, sendFile, serve, sha256 } from './servers.ts';

vi.mock('../../../src/host/paths.ts', () => ({ cacheDirectory: () => scratch('cache') }));
beforeEach(() => rmSync(scratch('cache'), { recursive: true, force: true }));

const content = randomBytes(1_000_000);
const artifact = { name: 'tool v1', url: 'https://a.test/v1/tool', checksum: { url: 'https://a.test/v1/sums' } };
const entry = cachePath(artifact.url);
const brisk = { retries: 2, pauseMs: 1 };
const isWhole = (path) => readFileSync(path).equals(content);

/** A mirror whose checksums are right, and whose nth answer for the file is up to `answer`. */
async function mirror(answer = (request, response, _nth) => sendFile(request, response, content)) {
  const ranges: (string | undefined)[] = [];
  const server = await serve((request, response) => {
    if (request.url === '/a.test/v1/sums') return response.end(`${sha256('')}  tool.zst\n${sha256(content)}  tool\n`);
    answer(request, response, ranges.push(request.headers.range));
  });
  const settings = { caFile, mirror: server.url };
  const fetch = (work = activity(), patience = brisk) => download(artifact, { ...settings, patience }, work);
  return { ...server, ranges, settings, fetch };
}

function leavePart(bytes) {
  mkdirSync(dirname(entry), { recursive: true });
  writeFileSync(`${entry}.part`, bytes);
}

test("k3s's images are verified by their own checksum file if the release's list omits them", async () => {
  const files = {
    'sha256sum-amd64.txt': `${sha256('')}  k3s\n`,
    'k3s-airgap-images-amd64.tar.zst': content,
  };
  const { url } = await serve((request, response) => {
    const body = files[request.url.split('/').at(-1)];
    response.writeHead(body ? 200 : 404).end(body);
  });
  const fetch = () => downloadImages(k3sArtifacts('v1.34.1+k3s1', 'amd64').images, { caFile, mirror: url }, activity());
  await expect(fetch()).rejects.toMatchObject({ code: 'checksum-missing' });
  files['k3s-airgap-images-amd64.sha256sum'] = `${sha256(content)}  k3s-airgap-images-amd64.tar.zst\n`;
  expect(isWhole(await fetch())).toBe(true);
});

describe('the cache', () => {
  test('a download reports progress, and a second contacts nothing', async () => {
    const { fetch, requests } = await mirror();
    const work = activity();
    expect(isWhole(await fetch(work))).toBe(true);
    expect(work.progress).toHaveBeenLastCalledWith('Downloading tool v1', { bytes: 1e6, total: 1e6 });
    await fetch();
    expect(requests).toHaveLength(2);
  });

  test('a damaged entry is fetched again', async () => {
    const { fetch } = await mirror();
    writeFileSync(await fetch(), randomBytes(content.length));
    expect(isWhole(await fetch())).toBe(true);
  });

  test('calls at the same time share one transfer', async () => {
    const { fetch, ranges } = await mirror();
    expect(await Promise.all([fetch(), fetch(), fetch()])).toEqual([entry, entry, entry]);
    expect(ranges).toHaveLength(1);
  });

  test('a seeded artifact or text needs no network, and a wrong seed is refused', async () => {
    const { fetch, requests, settings } = await mirror();
    writeFileSync(scratch('seed'), 'kind: Pod');
    await expect(seedCache(artifact.url, scratch('seed'), sha256(content))).rejects.toMatchObject({
      code: 'checksum-mismatch',
    });
    expect(existsSync(entry)).toBe(false);
    await seedCache(artifact.url, scratch('seed'), sha256('kind: Pod'));
    expect(readFileSync(await fetch(), 'utf8')).toBe('kind: Pod');
    expect(await fetchText(artifact.url, settings)).toBe('kind: Pod');
    expect(requests).toEqual([]);
  });

  test('a text is fetched again each time', async () => {
    const { settings } = await mirror((_, response, nth) => response.end(`text ${nth}`));
    expect([await fetchText(artifact.url, settings), await fetchText(artifact.url, settings)]).toEqual([
      'text 1',
      'text 2',
    ]);
  });
});

describe('resuming', () => {
  test('a download that keeps breaking completes, as long as it makes progress', async () => {
    const { fetch, ranges } = await mirror((request, response, nth) =>
      sendFile(request, response, content, { upTo: nth * 150_000 }),
    );
    expect(isWhole(await fetch())).toBe(true);
    expect(ranges.length).toBeGreaterThan(brisk.retries + 1);
    for (const range of ranges.slice(1)) expect(range).toMatch(/^bytes=[1-9]\d*-$/);
  });

  test('a stall is noticed', async () => {
    const { fetch, ranges } = await mirror((request, response, nth) =>
      sendFile(request, response, content, nth === 1 ? { upTo: 1000, hang: true } : {}),
    );
    expect(isWhole(await fetch(activity(), { ...brisk, stallMs: 1000 }))).toBe(true);
    expect(ranges.at(-1)).toBe('bytes=1000-');
  });

  test('the next run continues one that was interrupted', async () => {
    const { fetch, ranges } = await mirror((request, response, nth) =>
      sendFile(request, response, content, nth === 1 ? { upTo: 300_000, hang: true } : {}),
    );
    const stop = new AbortController();
    const first = fetch(activity(stop.signal));
    await vi.waitFor(() => expect(statSync(`${entry}.part`).size).toBe(300_000), 20_000);
    stop.abort(new Error('stopped'));
    await expect(first).rejects.toThrow('stopped');
    expect(existsSync(entry)).toBe(false);
    expect(isWhole(await fetch())).toBe(true);
    expect(ranges).toEqual([undefined, 'bytes=300000-']);
  });

  test.each([
    ['a server that ignores Range', content.subarray(0, 500), false, 1],
    ['a part of another file', randomBytes(500), true, 2],
    ['a part that is too long', randomBytes(content.length + 1), true, 2],
    ['a part that is complete', content, true, 0],
  ])('%s still gives the right file', async (_, part, ranges, transfers) => {
    const server = await mirror((request, response) => sendFile(request, response, content, { ranges }));
    leavePart(part);
    expect(isWhole(await server.fetch())).toBe(true);
    expect(server.ranges).toHaveLength(transfers);
  });
});

describe('error pages and incomplete downloads', () => {
  const page = '\n<!DOCTYPE html><title>Guest Wi-Fi</title>';
  test.each([
    ['checksum-mismatch', 1, (_, response) => response.end(content.subarray(0, 500_000))],
    ['download-login-page', 1, (_, response) => response.end(page)],
    ['download-not-found', 1, (_, response) => response.writeHead(404).end('<?xml version="1.0"?><Error/>')],
    ['download-refused', 1, (_, response) => response.writeHead(403).end()],
    ['download-server-error', 3, (_, response) => response.writeHead(503).end()],
    ['download-unreachable', 3, (request) => request.socket.destroy()],
  ])('%s after %i attempts, and nothing is cached', async (code, attempts, answer) => {
    const { fetch, ranges } = await mirror(answer);
    await expect(fetch()).rejects.toMatchObject({ code });
    expect(ranges).toHaveLength(attempts);
    expect([entry, `${entry}.part`].filter(existsSync)).toEqual([]);
  });

  test('a download that always breaks at the same byte fails', async () => {
    const { fetch } = await mirror((request, response) =>
      sendFile(request, response, content, { upTo: 1000, ranges: false }),
    );
    await expect(fetch()).rejects.toMatchObject({ code: 'download-unreachable' });
  });

  test.each([
    ['download-login-page', page],
    ['checksum-missing', `${sha256(content)}  tool-arm64\n`],
  ])('%s, from the checksum file', async (code, listing) => {
    const { url } = await serve((_, response) => response.end(listing));
    await expect(download(artifact, { caFile, mirror: url }, activity())).rejects.toMatchObject({ code });
  });

  test.runIf(existsSync('/dev/full'))('a full disk is named, and the part is removed', async () => {
    const { fetch } = await mirror();
    mkdirSync(dirname(entry), { recursive: true });
    symlinkSync('/dev/full', `${entry}.part`);
    await expect(fetch()).rejects.toMatchObject({ code: 'disk-full' });
    expect(existsSync(`${entry}.part`)).toBe(false);
  });
});

describe('tools', () => {
  const program = '#!/bin/sh\necho ours\n';
  beforeEach(() => {
    mkdirSync(scratch('bin'), { recursive: true });
    vi.stubEnv('PATH', scratch('bin'));
  });

  test.each(['k3d', 'helm'] as const)('%s is downloaded once, runs, and is replaced when damaged', async (name) => {
    const { url, member } = toolArtifact(name, {});
    let file = Buffer.from(program);
    if (member) {
      mkdirSync(dirname(scratch(member)), { recursive: true });
      writeFileSync(scratch(member), program);
      file = await create({ gzip: true, cwd: scratch('.') }, [member]).concat();
    }
    const fileName = url.split('/').at(-1);
    const server = await serve((request, response) =>
      response.end(request.url?.endsWith(fileName) ? file : `${sha256(file)}  _dist/${fileName}\n`),
    );
    const settings = { caFile, mirror: server.url };
    expect(await findTool(name, settings)).toBeUndefined();
    const path = await ensureTool(name, settings, activity());
    expect(await findTool(name, settings)).toBe(path);
    expect(server.requests).toHaveLength(2);
    writeFileSync(path, 'damaged');
    expect(String(execFileSync(await ensureTool(name, settings, activity())))).toBe('ours\n');
  });

  test('one on PATH is used as it is', async () => {
    const { settings, requests } = await mirror();
    writeFileSync(scratch('bin/kind'), program, { mode: 0o755 });
    expect(await ensureTool('kind', settings, activity())).toBe(scratch('bin/kind'));
    expect(requests).toEqual([]);
  });
});
