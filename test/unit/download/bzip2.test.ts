import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { expect, test } from 'vitest';
import { bunzip2 } from '../../../src/download/bzip2.ts';

const noise = (size: number) => createHash('shake256', { outputLength: size }).update('noise').digest();
const compressed = (input: Buffer, level = 1) => execFileSync('bzip2', [`-${level}`], { input, maxBuffer: 2 ** 26 });
const unpacked = (bytes: Buffer) => Buffer.concat([...bunzip2(bytes)]);

test.each([
  ['nothing', Buffer.alloc(0)],
  ['one byte', Buffer.from('a')],
  ['runs of every length', Buffer.concat(Array.from({ length: 600 }, (_, size) => Buffer.alloc(size, size % 3)))],
  ['megabytes of zeros', Buffer.alloc(6_000_000)],
  ['several blocks of noise', noise(350_000)],
  ['text', Buffer.from(noise(100_000).toString('base64').replace(/[A-Z]/g, ' the '))],
])('it unpacks what the real bzip2 packs: %s', (_, input) => {
  for (const level of [1, 9]) expect(unpacked(compressed(input, level)).equals(input)).toBe(true);
});

test('a changed, truncated or foreign file is an error', () => {
  const good = compressed(noise(5000));
  for (const at of [2, 5, 11, 16, 40, 2000]) {
    const changed = Buffer.from(good);
    changed[at] ^= 0x10;
    expect(() => unpacked(changed), `byte ${at}`).toThrow(/damaged/);
  }
  expect(() => unpacked(good.subarray(0, 3000))).toThrow(/damaged/);
  expect(() => unpacked(Buffer.from('<html>'))).toThrow(/damaged/);
});
