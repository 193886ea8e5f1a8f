import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { linkBack, moveFolder } from '../../../src/host/move.ts';
import { parseKept } from '../../../src/kept-data/kept-store.ts';

const FORMAT_1 = readFileSync(new URL('../../fixtures/kept/format-1.json', import.meta.url), 'utf8');

test('format 1 opens whole', () => {
  expect(parseKept(FORMAT_1, 'the fixture')).toEqual(JSON.parse(FORMAT_1));
});

test('a list that is damaged, newer, or names a path outside its folder is refused', () => {
  const changed = (fields: object) => JSON.stringify({ ...JSON.parse(FORMAT_1), ...fields });
  expect(() => parseKept(FORMAT_1.slice(0, 200), 'it')).toThrow('damaged');
  expect(() => parseKept(changed({ format: 2 }), 'it')).toThrow('newer Slipway');
  for (const entry of ['..', '../etc', ''])
    expect(() => parseKept(changed({ entries: [entry] }), 'it')).toThrow('damaged');
});

test('a move overwrites nothing, and moving a link back onto its own folder does nothing', async () => {
  const folder = mkdtempSync(join(tmpdir(), 'slipway-test-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const [live, kept] = ['live', 'kept'].map((name) => join(folder, name));
  for (const path of [live, kept]) {
    mkdirSync(path);
    writeFileSync(join(path, 'file'), path);
  }
  const { signal } = new AbortController();
  await moveFolder(live, kept, signal);
  await linkBack(live, kept);
  await moveFolder(live, kept, signal);
  expect(
    readdirSync(folder)
      .sort()
      .map((name) => readFileSync(join(folder, name, 'file'), 'utf8')),
  ).toEqual([live, kept, live]);
});
