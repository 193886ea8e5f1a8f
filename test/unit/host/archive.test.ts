import { execFileSync, spawn } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { open } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { gunzipSync, gzipSync, zstdCompressSync } from 'node:zlib';
import { Header, Pax } from 'tar';
import { afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { BACKUP, verifyBackup } from '../../../src/backup/format.ts';
import { BUNDLE } from '../../../src/bundle/open.ts';
import { outputFile, readArchive, writeArchive } from '../../../src/host/archive.ts';
import { removeDeadScratch } from '../../../src/host/delete.ts';
import { removeNotedPartial } from '../../../src/host/partial.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const MIB = 2 ** 20;
const { signal } = new AbortController();
const fixture = (kind: string) => fs.readFileSync(join(import.meta.dirname, `../../fixtures/${kind}/format-1.tar.gz`));

let top: string;
beforeEach(() => {
  top = fs.mkdtempSync(join(tmpdir(), 'archive-'));
  fs.chmodSync(top, 0o755);
});
afterEach(() => {
  vi.unstubAllEnvs();
  fs.rmSync(top, { recursive: true });
});

/** Stored and not deflated, so that the bytes that a reader takes are the bytes that it has to unpack. */
const stored = (bytes: Buffer) => gzipSync(bytes, { level: 0 });

/** Offers a reader `start` and then `more`, up to 32 MiB, through a pipe, and counts what it takes. */
async function offer(kind, start: Buffer, more: Buffer) {
  const path = join(top, 'pipe');
  execFileSync('mkfifo', [path]);
  const reading = readArchive(path, kind, signal).catch((error) => error);
  const pipe = await open(path, 'w');
  let taken = 0;
  try {
    await pipe.writeFile(start);
    for (; taken < 32 * MIB; taken += more.length) await pipe.writeFile(more);
  } catch (error) {
    expect(error.code).toBe('EPIPE');
  } finally {
    await pipe.close();
  }
  return { outcome: await reading, taken };
}

function headerOf(fields: object): Buffer {
  const block = Buffer.alloc(512);
  new Header({ path: 'x', mtime: new Date(0), ...fields }).encode(block);
  return block;
}

describe.each([BACKUP, BUNDLE])('a $what', (kind) => {
  const sound = fixture(kind.what);
  const zeros = Buffer.alloc(MIB / 4);
  const nothing = Buffer.alloc(0);
  const note = new Pax({ comment: 'x'.repeat(MIB / 4) }).encode();

  test.each([
    ['zeros', nothing, stored(zeros)],
    ['zeros gzipped twice', nothing, stored(stored(zeros))],
    ['zeros in zstd', stored(zstdCompressSync(zeros)), stored(zstdCompressSync(zeros))],
    ['a sound one padded with zeros', sound, stored(zeros)],
    ['headers with no member', nothing, stored(note)],
    ['a member of a type that tar passes over', stored(headerOf({ type: 'SparseFile', size: 2 ** 30 })), stored(zeros)],
  ])('is refused after a few megabytes when it is %s', async (_, start, more) => {
    const { outcome, taken } = await offer(kind, start, more);
    expect(taken).toBeLessThan(4 * MIB);
    expect(outcome).toMatchObject({ code: 'archive-damaged' });
  });

  test('is read, and no further, when zeros follow the gzip stream', async () => {
    const { outcome, taken } = await offer(kind, sound, zeros);
    expect(taken).toBeLessThan(4 * MIB);
    expect(outcome).toMatchObject({ format: 1 });
  });

  test("is read with the padding of tar's largest usual blocks", async () => {
    const path = join(top, 'padded');
    fs.writeFileSync(path, gzipSync(Buffer.concat([gunzipSync(sound)], MIB)));
    expect((await readArchive(path, kind, signal)).format).toBe(1);
  });
});

test('a member that is read into memory has a limit, although its size and digest are as listed', async () => {
  const text = ' '.repeat(17 * MIB);
  const files = [{ name: 'ca.crt', size: text.length, sha256: createHash('sha256').update(text).digest('hex') }];
  const manifest = {
    format: 1,
    slipway: '0',
    createdAt: '',
    cluster: { type: 'k3s', name: 'k3s' },
    settings: {},
    files,
  };
  const members = [
    { name: 'backup.json', text: JSON.stringify(manifest) },
    { name: 'ca.crt', text },
  ];
  await writeArchive(join(top, 'large'), members, { signal, level: 1 });
  await expect(verifyBackup(join(top, 'large'), signal)).rejects.toMatchObject({ code: 'archive-damaged' });
});

test('a read ends with its signal, and with the error of a file that cannot be read', async () => {
  fs.writeFileSync(join(top, 'sound'), fixture('backup'));
  await expect(readArchive(join(top, 'sound'), BACKUP, AbortSignal.abort())).rejects.toThrow('aborted');
  await expect(readArchive(top, BACKUP, signal)).rejects.toMatchObject({ code: 'EISDIR' });
});

const outputTo = (output: string) => outputFile(resolveSettings({ output }), 'backup');
const refusal = (message: string, fix: string) => ({
  code: 'bad-output',
  message: expect.stringContaining(message),
  fix: expect.stringContaining(fix),
});

test('finding a place for an archive creates nothing', async () => {
  const { mtimeMs } = fs.statSync(top);
  expect((await outputTo(top)).path).toMatch(/slipway-backup-.*\.tar\.gz$/);
  expect([fs.readdirSync(top), fs.statSync(top).mtimeMs]).toEqual([[], mtimeMs]);
});

test("a name that is too long for the temporary file's suffix is refused", async () => {
  for (const length of [250, 300])
    await expect(outputTo(join(top, 'x'.repeat(length)))).rejects.toMatchObject(refusal('too long', '--output'));
});

describe.runIf(process.getuid() === 0 && process.platform === 'linux')('under sudo', () => {
  const [uid, gid] = ['-u', '-g'].map((flag) => String(execFileSync('id', [flag, 'nobody'])).trim());
  beforeEach(() => {
    for (const [name, value] of Object.entries({ SUDO_USER: 'nobody', SUDO_UID: uid, SUDO_GID: gid }))
      vi.stubEnv(name, value);
  });

  test("root's directory within the user's is refused, since it would be written as the user", async () => {
    const roots = join(top, 'home/roots');
    fs.mkdirSync(roots, { recursive: true, mode: 0o755 });
    fs.chownSync(join(top, 'home'), Number(uid), Number(gid));
    await expect(outputTo(roots)).rejects.toMatchObject(refusal(`nobody may not write to ${roots}`, 'nobody'));
    expect((await outputTo(join(top, 'home'))).owner.name).toBe('nobody');
    expect(fs.readdirSync(join(top, 'home'), { recursive: true })).toEqual(['roots']);
  });

  test("root's file in a sticky directory is refused, since the user could not replace it", async () => {
    execFileSync('chmod', ['1777', top]);
    fs.writeFileSync(join(top, 'old'), '');
    const replacing = outputFile(resolveSettings({ output: join(top, 'old'), force: true }), 'backup');
    await expect(replacing).rejects.toMatchObject(refusal('nobody may not replace', '--output'));
  });

  test('a directory that the user cannot change is written by root', async () => {
    expect((await outputTo(join(top, 'backup'))).path).toBe(join(top, 'backup'));
  });
});

test("the next run removes a killed run's half-written archive, and leaves a live run's", async () => {
  vi.stubEnv('TMPDIR', top);
  const script = `const { writeArchive } = await import(process.argv[1]);
    const check = async () => { console.log('written'); await Bun.stdin.text(); };
    await writeArchive(process.argv[2], [{ name: 'a', text: 'a' }], { signal: new AbortController().signal, check });`;
  const source = join(import.meta.dirname, '../../../src/host/archive.ts');
  const writer = spawn(process.execPath, ['--eval', script, source, join(top, 'out.tar.gz')], { env: process.env });
  await once(writer.stdout, 'data');
  await removeDeadScratch(removeNotedPartial);
  expect(fs.readdirSync(top)).toContain('out.tar.gz.partial');
  writer.kill('SIGKILL');
  await once(writer, 'exit');
  await removeDeadScratch(removeNotedPartial);
  expect(fs.readdirSync(top)).toEqual([]);
});
