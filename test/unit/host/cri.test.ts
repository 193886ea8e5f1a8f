import { mkdtempSync, rmSync } from 'node:fs';
import { createServer } from 'node:http2';
import { tmpdir } from 'node:os';
import { expect, onTestFinished, test } from 'vitest';
import { pullThroughCri } from '../../../src/host/cri.ts';

const never = new AbortController().signal;

/** `statusOf` gives each call's gRPC status. A call for which it gives none stays open. */
function runtime(statusOf: (method: string) => number | undefined) {
  const directory = mkdtempSync(`${tmpdir()}/cri-`);
  const calls: { method: string; body: Buffer }[] = [];
  const server = createServer().on('stream', async (stream, headers) => {
    stream.on('error', () => {});
    const method = headers[':path'].replace('/runtime.v1.ImageService/', '');
    const chunks = [];
    stream.on('data', (chunk) => chunks.push(chunk));
    await new Promise((resolve) => stream.on('end', resolve));
    calls.push({ method, body: Buffer.concat(chunks) });
    const status = statusOf(method);
    if (status === undefined) return;
    if (status !== 0) return stream.respond({ 'grpc-status': status, 'grpc-message': 'no' }, { endStream: true });
    stream.respond({}, { waitForTrailers: true });
    stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': 0 })).end(Buffer.alloc(5));
  });
  onTestFinished(() => {
    server.close();
    rmSync(directory, { recursive: true });
  });
  const socket = `${directory}/socket`;
  return { socket, calls, start: () => server.listen(socket) };
}

test('a pull waits until the runtime is initialized, and sends a long name with a length of two bytes', async () => {
  let probes = 0;
  const { socket, calls, start } = runtime((method) => (method === 'ImageFsInfo' && ++probes === 1 ? 2 : 0));
  const image = 'x'.repeat(200);
  const pulling = pullThroughCri(socket, image, never);
  start();
  await pulling;
  expect(calls.map(({ method }) => method)).toEqual(['ImageFsInfo', 'ImageFsInfo', 'PullImage']);
  expect(calls[2].body.toString('hex')).toBe(`00000000ce0acb010ac801${Buffer.from(image).toString('hex')}`);
});

test('a failed pull is an error', async () => {
  const { socket, start } = runtime((method) => (method === 'PullImage' ? 5 : 0));
  start();
  await expect(pullThroughCri(socket, 'a/b:1', never)).rejects.toThrow('gRPC status 5: no');
});

test('the signal stops a pull that hangs, and a wait for a runtime that never starts', async () => {
  const stop = new AbortController();
  const { socket, start } = runtime((method) => (method === 'PullImage' ? void stop.abort() : 0));
  start();
  const pulls = [socket, `${socket}-absent`].map((each) => pullThroughCri(each, 'a/b:1', stop.signal));
  expect((await Promise.allSettled(pulls)).map(({ status }) => status)).toEqual(['rejected', 'rejected']);
});
