import { execFile } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { afterAll, expect, test } from 'vitest';
import { readUserBytes } from '../../../src/settings/input.ts';

const directory = mkdtempSync(join(tmpdir(), 'slipway-bytes-'));
afterAll(() => rmSync(directory, { recursive: true }));

test('a file is read up to its limit, and one byte more is refused', () => {
  const path = join(directory, 'file');
  writeFileSync(path, 'x'.repeat(5_000));
  expect(String(readUserBytes(path, 'file', 5_000))).toBe('x'.repeat(5_000));
  expect(() => readUserBytes(path, 'file', 4_999)).toThrow('over the limit');
});

test('a pipe, which has no size, is read whole', async () => {
  const path = join(directory, 'pipe');
  await promisify(execFile)('mkfifo', [path]);
  const writing = promisify(execFile)('sh', ['-c', 'seq 50000 >"$0"', path]);
  expect(String(readUserBytes(path, 'file'))).toBe(Array.from({ length: 50_000 }, (_, n) => `${n + 1}\n`).join(''));
  await writing;
});

test('a device that never ends is refused', () => {
  expect(() => readUserBytes('/dev/zero', 'file')).toThrow('over the limit');
});
