import { Database } from 'bun:sqlite';
import { createHash } from 'node:crypto';
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { copyLiveSqlite } from '../../../src/backup/datastore.ts';
import { BACKUP, verifyBackup } from '../../../src/backup/format.ts';
import { restoredOptions } from '../../../src/backup/restore/options.ts';
import { listMembers, readArchive, unpackInto, writeArchive } from '../../../src/host/archive.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const FORMAT_1 = fileURLToPath(new URL('../../fixtures/backup/format-1.tar.gz', import.meta.url));
const { signal } = new AbortController();

let folder: string;
beforeEach(() => {
  folder = mkdtempSync(join(tmpdir(), 'backup-'));
});
afterEach(() => rmSync(folder, { recursive: true }));

/** The fixture written again, with other members or another manifest. `listed` is what the manifest then names. */
async function variant({ change = (members) => members, listed = change, manifest = {} } = {}) {
  const unpacked = mkdtempSync(join(folder, 'unpacked-'));
  const backup = await readArchive(FORMAT_1, BACKUP, signal, unpackInto(unpacked));
  const members = backup.files.map(({ name }) => ({ name, file: join(unpacked, name) }));
  const text = JSON.stringify({ ...backup, files: await listMembers(listed(members), signal), ...manifest });
  const path = join(folder, 'variant.tar.gz');
  await writeArchive(path, [{ name: 'backup.json', text }, ...change(members)], { signal });
  return path;
}
const withToken = (text: string) => (members) =>
  members.map((each) => (each.name === 'k3s/token' ? { name: each.name, text } : each));
const same = (members) => members;

test('a backup of format 1 opens', async () => {
  const { backup, token } = await verifyBackup(FORMAT_1, signal);
  expect(token).toMatch(/::server:fixture-password$/);
  expect(backup).toMatchObject({
    settings: { nodeName: 'web-1', podCidr: '10.50.0.0/16' },
    identity: { data: { cluster_id: 'cluster-1' } },
    k3s: { version: 'v1.34.3+k3s1', datastore: 'sqlite', volumeFolders: ['/var/lib/slipway/volumes/k3s'] },
  });
  expect(Object.values(restoredOptions(backup.k3s, resolveSettings({}, backup.settings)))).toEqual([
    { disable: 'servicelb', 'tls-san': ['192.0.2.7', 'api.example.com'] },
    { 'cluster-cidr': '10.50.0.0/16' },
  ]);
});

test('an archive is private, and keeps long names and large members', async () => {
  const long = { name: `${'a'.repeat(120)}/${'b'.repeat(120)}`, text: 'x'.repeat(3_000_001) };
  const path = await variant({ change: (members) => [...members, long, { name: 'empty', text: '' }] });
  expect(statSync(path).mode & 0o777).toBe(0o600);
  await readArchive(path, BACKUP, signal, unpackInto(join(folder, 'out')));
  expect(readFileSync(join(folder, 'out', long.name), 'utf8')).toBe(long.text);
});

test.each([
  [
    'changed bytes',
    { change: withToken('x'.repeat(93)), listed: withToken('y'.repeat(93)) },
    /does not match its digest/,
  ],
  ['another size', { change: withToken('short'), listed: same }, /listed size/],
  ['a missing member', { change: (members) => members.slice(1), listed: same }, /is missing/],
  ['an unlisted member', { change: (members) => [...members, { name: 'more', text: '' }], listed: same }, /not listed/],
  ['a member twice', { change: (members) => [...members, members[0]] }, /comes twice/],
  ['a path upwards', { change: (members) => [{ name: '../escaped', text: 'x' }, ...members] }, /leads out/],
  ['no token', { change: (members) => members.filter(({ name }) => name !== 'k3s/token') }, /lacks/],
  ['a manifest of something else', { manifest: { settings: 1 } }, /cannot be read/],
  ['a newer format', { manifest: { format: 2 } }, /newer Slipway/],
  [
    "row 49: another cluster's token",
    { change: withToken('K10abc::server:another-password\n') },
    /not the one that its datastore/,
  ],
])('%s is refused', async (_, how, message) => {
  await expect(verifyBackup(await variant(how), signal)).rejects.toMatchObject({
    exitCode: 64,
    message: expect.stringMatching(message),
  });
});

test('a path that escapes is not written, whether relative or absolute', async () => {
  for (const name of ['../escaped', join(folder, 'escaped')]) {
    const path = await variant({ change: () => [{ name, text: 'x' }] });
    await expect(readArchive(path, BACKUP, signal, unpackInto(join(folder, 'out')))).rejects.toThrow('leads out');
    expect(readdirSync(folder).filter((entry) => ['escaped', 'out'].includes(entry))).toEqual([]);
  }
});

test('a file that is cut short, or has any byte of its contents changed, is refused', async () => {
  const whole = readFileSync(FORMAT_1);
  const path = join(folder, 'damaged.tar.gz');
  // gzip's header of ten bytes has fields that mean nothing.
  for (let at = 10; at < whole.length; at += 53) {
    const flipped = Buffer.from(whole);
    flipped[at] ^= 0x55;
    for (const bytes of [whole.subarray(0, at - 10), flipped]) {
      writeFileSync(path, bytes);
      await expect(verifyBackup(path, signal), `at ${at}`).rejects.toMatchObject({ code: 'archive-damaged' });
    }
  }
});

test('a SQLite datastore is copied while it is being written, with what is committed and no more', async () => {
  mkdirSync(join(folder, 'server/db'), { recursive: true });
  const live = new Database(join(folder, 'server/db/state.db'));
  live.run('PRAGMA journal_mode = WAL; CREATE TABLE kine (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT)');
  live.run("INSERT INTO kine VALUES (7, 'only in the log'), (9, 'compacted'); DELETE FROM kine WHERE id = 9");
  live.run("BEGIN IMMEDIATE; INSERT INTO kine (name) VALUES ('uncommitted')");
  const digest = () =>
    createHash('sha256')
      .update(readFileSync(join(folder, 'server/db/state.db')))
      .digest('hex');
  const before = digest();

  expect(await copyLiveSqlite(folder, folder)).toBe(true);
  expect(digest()).toBe(before);
  live.run('COMMIT');
  live.close();
  const copy = new Database(join(folder, 'state.db'));
  // The ids are Kubernetes' revisions, so they and their counter must stay.
  expect(copy.query('SELECT id, name FROM kine').values()).toEqual([[7, 'only in the log']]);
  expect(copy.query('SELECT seq FROM sqlite_sequence').values()).toEqual([[9]]);
  copy.close();
});
