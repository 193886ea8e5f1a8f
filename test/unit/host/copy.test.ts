import { mkdtempSync, rmSync, statSync, utimesSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { isCopyOf, stampOfCopy } from '../../../src/host/copy.ts';

const never = new AbortController().signal;

function files(originalText: string, copyText: string) {
  const directory = mkdtempSync(join(tmpdir(), 'slipway-copy-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  const paths = { original: join(directory, 'original'), copy: join(directory, 'copy') };
  writeFileSync(paths.original, originalText);
  writeFileSync(paths.copy, copyText);
  return paths;
}

test('without a matching stamp, the bytes decide', async () => {
  const [same, other] = [files('one', 'one'), files('one', 'two')];
  expect(await isCopyOf(same.original, same.copy, ['old'], never)).toBe(true);
  expect(await isCopyOf(other.original, other.copy, [undefined], never)).toBe(false);
  expect(await isCopyOf(same.original, `${same.copy}.missing`, [undefined], never)).toBe(false);
});

test('with a matching stamp, the bytes are not read', async () => {
  const { original, copy } = files('one', 'two');
  expect(await isCopyOf(original, copy, [await stampOfCopy(original, copy)], never)).toBe(true);
});

test.each(['original', 'copy'])('a write to the %s is noticed, though it keeps its size and time', async (which) => {
  const paths = files('one', 'one');
  utimesSync(paths[which], 1, 1);
  const stamp = await stampOfCopy(paths.original, paths.copy);
  const changed = () => statSync(paths[which], { bigint: true }).ctimeNs;
  const before = changed();
  // The kernel's clock for files moves in ticks.
  await vi.waitUntil(() => {
    writeFileSync(paths[which], 'two');
    utimesSync(paths[which], 1, 1);
    return changed() !== before;
  });
  expect(await isCopyOf(paths.original, paths.copy, [stamp], never)).toBe(false);
});
