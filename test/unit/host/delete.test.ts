import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, expect, test } from 'vitest';
import { makeScratch, removeCommand, removeTree } from '../../../src/host/delete.ts';

const SOURCE = join(import.meta.dirname, '../../../src');
const root = mkdtempSync(join(tmpdir(), 'delete-'));
afterAll(() => rmSync(root, { recursive: true }));

function made(name: string) {
  mkdirSync(join(root, name, 'inner'), { recursive: true });
  return join(root, name);
}

test('no other file deletes recursively', () => {
  const recursive = [
    /\b(rm|rmdir)(Sync)?\([^;]*recursive/,
    /\brm( +-[-\w]+)* +(-[a-zA-Z]*[rR]|--recursive)/,
    /'rm',( '-[-\w]+',)* '(-[a-zA-Z]*[rR]|--recursive)/,
    /[ ']-delete\b/,
  ];
  const deleting = readdirSync(SOURCE, { recursive: true, encoding: 'utf8' })
    .filter((file) => /\.(ts|sh)$/.test(file))
    .filter((file) => {
      // A command that an error suggests is the user's to run.
      const code = readFileSync(join(SOURCE, file), 'utf8').replace(/^ *fix: .*$/gm, '');
      return recursive.some((pattern) => pattern.test(code));
    });
  expect(deleting).toEqual(['host/delete.ts']);
});

test('a tree without valid evidence of ownership is refused, and kept', async () => {
  const path = made('photos');
  for (const evidence of ['own', 'reserved', { recorded: [join(root, 'photo'), join(path, 'inner')] }] as const) {
    await expect(removeTree(path, evidence)).rejects.toThrow('there is no evidence');
    expect(() => removeCommand(path, evidence)).toThrow('there is no evidence');
  }
  await expect(removeTree(`${root}/ours/../photos`, { recorded: [`${root}/ours`] })).rejects.toThrow(
    'there is no evidence',
  );
  expect(readdirSync(path)).toEqual(['inner']);
});

test('each kind of evidence allows the deletion of its own tree, and no link is followed', async () => {
  const scratch = makeScratch(join(root, 'scratch-'));
  const linked = made('linked');
  symlinkSync(linked, join(scratch.path, 'link'));
  await removeTree(join(scratch.path, 'link'), 'own');
  expect(readdirSync(scratch.path)).toEqual([]);
  scratch.remove();
  await removeTree(made('.slipway-restoring'), 'reserved');
  await removeTree(made('noted'), { recorded: [join(root, 'noted')] });
  expect([scratch.path, join(root, '.slipway-restoring'), join(root, 'noted')].filter(existsSync)).toEqual([]);
  expect(readdirSync(linked)).toEqual(['inner']);
});
