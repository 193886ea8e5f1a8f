import { Database } from 'bun:sqlite';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { inspectDatastore } from '../../../src/backup/inspect-datastore.ts';
import { findRepository } from '../../../src/backup/repository/access.ts';
import { chooseSnapshot, outdatedSnapshots } from '../../../src/backup/repository/snapshots.ts';
import { redact } from '../../../src/engine/redact.ts';
import { childEnvironment } from '../../../src/host/environment.ts';
import { parseSetting, resolveSettings } from '../../../src/settings/resolve.ts';

let directory: string;
beforeEach(() => {
  directory = mkdtempSync(join(tmpdir(), 'repository-'));
});
afterEach(() => {
  vi.unstubAllEnvs();
  rmSync(directory, { recursive: true });
});

const own = { node: 'web-one', cluster: 'aaa', role: 'server' };
const snapshot = (id: string, other = {}) => ({ id, time: '', ...own, withVolumes: true, isDraft: false, ...other });
const ids = (snapshots) => snapshots.map(({ id }) => id);

test("retention counts only this node's backups of the same kind, and keeps the new one whatever the clock said", () => {
  const others = [
    { node: 'web-two' },
    { cluster: 'bbb' },
    { role: 'worker' },
    { isDraft: true },
    { withVolumes: false },
  ];
  const made = snapshot('new');
  const all = [snapshot('a'), ...others.map((other) => snapshot('other', other)), snapshot('b'), made, snapshot('c')];
  expect(ids(outdatedSnapshots(all, made, 1))).toEqual(['a', 'b', 'c']);
  expect(ids(outdatedSnapshots(all, made, 3))).toEqual(['c']);
  expect(ids(outdatedSnapshots(all, made, 4))).toEqual([]);
});

test('a restore never guesses between clusters or nodes, and never uses a temporary snapshot', () => {
  const worker = { role: 'worker', node: 'worker-one' };
  const one = [snapshot('dddd', { isDraft: true }), snapshot('eeee', worker), snapshot('aaaa1'), snapshot('aaaa2')];
  const two = [snapshot('bbbb', { cluster: 'bbb' }), ...one];
  const choose = (all, options = {}) => {
    try {
      return chooseSnapshot(all, { address: '/srv/r', ...options }).id;
    } catch (error) {
      return error.code;
    }
  };
  expect(choose(one)).toBe('aaaa1');
  expect(choose(two)).toBe('snapshot-ambiguous');
  expect(choose(two, { own })).toBe('aaaa1');
  expect(choose(two, { own: { ...own, ...worker } })).toBe('eeee');
  expect(choose(two, { own: { ...own, ...worker, node: 'worker-two' } })).toBe('snapshot-not-found');
  expect(choose(two, { name: 'AAAA2' })).toBe('aaaa2');
  expect(choose(two, { name: 'aaaa' })).toBe('snapshot-ambiguous');
  expect(choose(two, { name: 'dddd' })).toBe('snapshot-not-found');
});

test('an address is read as restic reads it, and a refusal shows no password', () => {
  const parse = (text: string) => parseSetting('repository', text, '--repository');
  expect(parse(' "S3:https://s3.example.com:9000/bucket"\r')).toBe('s3:https://s3.example.com:9000/bucket');
  expect(parse('sftp://me@example.com:2222//srv/r')).toBe('sftp://me@example.com:2222//srv/r');
  expect(parse('local:/srv/r/')).toBe('/srv/r');
  for (const text of ['me@example.com:/srv', 'https://example.com/r', 's3:']) expect(() => parse(text)).toThrow('but');
  for (const text of ['s3:https://key:hush-hush@example.com/r', 'rest:https://me:hush/hush@example.com/r']) {
    expect(() => parse(text)).toThrow();
    expect(redact(text)).not.toContain('hush');
  }
});

const find = (overrides) => findRepository({ settings: resolveSettings(overrides), warn() {} });

test("a password means what it does to restic, and no other child gets it or the back end's keys", async () => {
  const variables = {
    RESTIC_PASSWORD: '"quoted" ',
    AWS_SECRET_ACCESS_KEY: 'the-secret-key\r',
    B2_ACCOUNT_KEY: 'other',
  };
  for (const [name, value] of Object.entries({ ...variables, AWS_ACCESS_KEY_ID: 'id' })) vi.stubEnv(name, value);
  const repository = 's3:https://s3.example.com/r';
  const found = await find({ repository });
  expect(found.variables).toMatchObject({ RESTIC_PASSWORD: '"quoted" ', AWS_SECRET_ACCESS_KEY: 'the-secret-key' });
  expect(found.variables).not.toHaveProperty('B2_ACCOUNT_KEY');
  expect(childEnvironment()).toMatchObject({ RESTIC_PASSWORD: undefined, AWS_SECRET_ACCESS_KEY: undefined });
  expect(redact('the-secret-key')).toBe('[redacted]');

  const passwordFile = join(directory, 'password');
  const utf16 = () => Buffer.from('\uFEFFpässword\r\n', 'utf16le');
  for (const bytes of ['pässword', '\uFEFF pässword\r\n', utf16(), utf16().swap16()]) {
    writeFileSync(passwordFile, bytes);
    expect((await find({ repository, passwordFile })).variables.RESTIC_PASSWORD).toBe('pässword');
  }
  writeFileSync(passwordFile, '\n');
  await expect(find({ repository, passwordFile })).rejects.toThrow('is empty');
  vi.stubEnv('RESTIC_PASSWORD_COMMAND', 'echo "from a command"');
  expect((await find({ repository })).variables.RESTIC_PASSWORD).toBe('from a command');
});

test('a SQLite datastore is opened, and one with a damaged page is refused', async () => {
  const file = join(directory, 'state.db');
  const database = new Database(file);
  database.run('CREATE TABLE kine (name TEXT); CREATE INDEX names ON kine (name)');
  database.run("INSERT INTO kine VALUES ('/registry/a'), ('/registry/a'), ('/registry/b')");
  database.close();
  expect(await inspectDatastore(directory)).toContain('has 2 keys');
  writeFileSync(file, readFileSync(file).fill(7, 2 * 4096));
  await expect(inspectDatastore(directory)).rejects.toMatchObject({ code: 'datastore-damaged' });
});
