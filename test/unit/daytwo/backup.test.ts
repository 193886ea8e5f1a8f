import { Database } from 'bun:sqlite';
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import {
  lchownSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { copyLiveSqlite } from '../../../src/backup/datastore.ts';
import { BACKUP, unpackBackup, verifyBackup } from '../../../src/backup/format.ts';
import { restoredOptions } from '../../../src/backup/restore/options.ts';
import { requireFittingHost } from '../../../src/backup/restore/restore-check.ts';
import { extractVolumes, moveVolumesIn, unpackVolumes, volumesToPack } from '../../../src/backup/volumes.ts';
import { listMembers, readArchive, unpackInto, writeArchive } from '../../../src/host/archive.ts';
import { pinnedTo } from '../../../src/kept-data/volumes.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const FORMAT_1 = fileURLToPath(new URL('../../fixtures/backup/format-1.tar.gz', import.meta.url));
const { signal } = new AbortController();

let directory: string;
beforeEach(() => {
  directory = mkdtempSync(join(tmpdir(), 'backup-'));
});
afterEach(() => rmSync(directory, { recursive: true }));

/** The fixture written again, with other members or another manifest. `listed` is what the manifest then names. */
async function variant({ change = (members) => members, listed = change, manifest = {} } = {}) {
  const unpacked = mkdtempSync(join(directory, 'unpacked-'));
  const backup = await readArchive(FORMAT_1, BACKUP, signal, unpackInto(unpacked));
  const members = backup.files.map(({ name }) => ({ name, file: join(unpacked, name) }));
  const text = JSON.stringify({ ...backup, files: await listMembers(listed(members), signal), ...manifest });
  const path = join(directory, 'variant.tar.gz');
  await writeArchive(path, [{ name: 'backup.json', text }, ...change(members)], { signal });
  return path;
}
const withToken = (text: string) => (members) =>
  members.map((each) => (each.name === 'k3s/token' ? { name: each.name, text } : each));
const same = (members) => members;

test('a backup of format 1 is read', async () => {
  const { backup, token } = await verifyBackup(FORMAT_1, signal);
  expect(token).toMatch(/::server:fixture-password$/);
  expect(backup).toMatchObject({
    settings: { nodeName: 'web-1', podCidr: '10.50.0.0/16' },
    identity: { data: { cluster_id: 'cluster-1' } },
    k3s: { version: 'v1.34.3+k3s1', datastore: 'sqlite', volumeFolders: ['/var/lib/slipway/volumes/k3s'] },
  });
  expect(Object.values(restoredOptions(backup.k3s, resolveSettings({}, backup.settings)))).toEqual([
    { 'disable+': ['servicelb'], 'tls-san+': ['192.0.2.7', 'api.example.com'] },
    { 'cluster-cidr': '10.50.0.0/16' },
  ]);
});

test('an archive is private, and keeps long names and large members', async () => {
  const long = { name: `${'a'.repeat(120)}/${'b'.repeat(120)}`, text: 'x'.repeat(3_000_001) };
  const path = await variant({ change: (members) => [...members, long, { name: 'empty', text: '' }] });
  expect(statSync(path).mode & 0o777).toBe(0o600);
  await readArchive(path, BACKUP, signal, unpackInto(join(directory, 'out')));
  expect(readFileSync(join(directory, 'out', long.name), 'utf8')).toBe(long.text);
});

test.each([
  [
    'changed bytes',
    { change: withToken('x'.repeat(93)), listed: withToken('y'.repeat(93)) },
    /does not match its digest/,
  ],
  ['another size', { change: withToken('short'), listed: same }, /listed size/],
  ['a missing member', { change: (members) => members.slice(1), listed: same }, /is missing/],
  [
    'an unlisted member',
    { change: (members) => [...members, { name: 'more', text: '' }], listed: same },
    /not in its manifest/,
  ],
  ['a member twice', { change: (members) => [...members, members[0]] }, /appears twice/],
  ['a path upwards', { change: (members) => [{ name: '../escaped', text: 'x' }, ...members] }, /points outside/],
  [
    'no token',
    { change: (members) => members.filter(({ name }) => name !== 'k3s/token') },
    /does not contain k3s's token/,
  ],
  ['a manifest of something else', { manifest: { settings: 1 } }, /cannot be read/],
  ['a newer format', { manifest: { format: 2 } }, /newer Slipway/],
  [
    "another cluster's token",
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
  for (const name of ['../escaped', join(directory, 'escaped')]) {
    const path = await variant({ change: () => [{ name, text: 'x' }] });
    await expect(readArchive(path, BACKUP, signal, unpackInto(join(directory, 'out')))).rejects.toThrow(
      'points outside',
    );
    expect(readdirSync(directory).filter((entry) => ['escaped', 'out'].includes(entry))).toEqual([]);
  }
});

test('a file that is truncated, or has any byte of its contents changed, is refused', async () => {
  const whole = readFileSync(FORMAT_1);
  const path = join(directory, 'damaged.tar.gz');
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
  mkdirSync(join(directory, 'server/db'), { recursive: true });
  const live = new Database(join(directory, 'server/db/state.db'));
  live.run('PRAGMA journal_mode = WAL; CREATE TABLE kine (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT)');
  live.run("INSERT INTO kine VALUES (7, 'only in the log'), (9, 'compacted'); DELETE FROM kine WHERE id = 9");
  live.run("BEGIN IMMEDIATE; INSERT INTO kine (name) VALUES ('uncommitted')");
  const digest = () =>
    createHash('sha256')
      .update(readFileSync(join(directory, 'server/db/state.db')))
      .digest('hex');
  const before = digest();

  expect(await copyLiveSqlite(directory, directory)).toBe(true);
  expect(digest()).toBe(before);
  live.run('COMMIT');
  live.close();
  const copy = new Database(join(directory, 'state.db'));
  // The ids are Kubernetes' revisions, so they and their counter must stay.
  expect(copy.query('SELECT id, name FROM kine').values()).toEqual([[7, 'only in the log']]);
  expect(copy.query('SELECT seq FROM sqlite_sequence').values()).toEqual([[9]]);
  copy.close();
});

test('an archive that changes after it was verified is not unpacked', async () => {
  const verified = await verifyBackup(await variant(), signal);
  await variant({ change: (members) => [...members, { name: 'k3s/registries.yaml.new', text: 'other' }] });
  await expect(unpackBackup(verified, join(directory, 'out'), signal)).rejects.toThrow('has changed since');
  expect(readdirSync(directory)).not.toContain('out');
});

test('volumes are restored only to where a server keeps volumes', async () => {
  const verified = await verifyBackup(FORMAT_1, signal);
  const restoreTo = (path: string, { configured = path, dataDir = '/var/lib/rancher/k3s' } = {}) => {
    const { k3s, settings } = verified.backup;
    const changed = { ...k3s, options: { 'default-local-storage-path': [configured] }, volumeFolders: [path] };
    return requireFittingHost({
      ...verified,
      backup: { ...verified.backup, settings: { ...settings, dataDir }, k3s: changed },
    });
  };
  const disk = join(directory, 'disk');
  await restoreTo(disk);
  await restoreTo(join(disk, 'storage'), { configured: '/elsewhere', dataDir: disk });
  mkdirSync(join(disk, 'pvc-1_default_data'), { recursive: true });
  await restoreTo(disk);

  await expect(restoreTo(disk, { configured: '/elsewhere' })).rejects.toThrow('did not store volumes there');
  await expect(restoreTo('/etc/new.d')).rejects.toThrow('system or hidden');
  await expect(restoreTo(join(directory, '.ssh'))).rejects.toThrow('system or hidden');
  await expect(restoreTo(directory)).rejects.toThrow('contains disk, which is not a volume');
  symlinkSync(disk, join(directory, 'link'));
  if (process.getuid() === 0) lchownSync(join(directory, 'link'), 1000, 1000);
  await expect(restoreTo(join(directory, 'link/volumes'))).rejects.toThrow('a symlink that root does not own');
});

test("only volumes are packed from the user's volume directory, and volumes elsewhere are reported", async () => {
  for (const name of ['pvc-1_shop_db', 'shop/orders', 'photos', 'k3s/storage/pvc-2_old_db'])
    mkdirSync(join(directory, name), { recursive: true });
  const annotations = { 'pv.kubernetes.io/provisioned-by': 'rancher.io/local-path' };
  const volume = (path, node = 'one') => ({
    metadata: { annotations },
    spec: { local: { path }, nodeAffinity: pinnedTo(node) },
  });
  const paths = [join(directory, 'shop/orders'), join(directory, 'k3s/storage/pvc-2_old_db'), '/earlier/pvc-3'];
  const said = [];
  const found = await volumesToPack(
    { dataDir: join(directory, 'k3s'), nodeName: 'one' },
    new Map([['default-local-storage-path', [`${directory}/`]]]),
    [...paths.map((path) => volume(path)), volume('/earlier/pvc-4', 'two')],
    (text) => said.push(text),
  );
  expect(found.slice(-2).map((each) => [each.directory, each.entries.sort()])).toEqual([
    [join(directory, 'k3s/storage'), ['pvc-2_old_db']],
    [directory, ['pvc-1_shop_db', 'shop']],
  ]);
  expect(said).toEqual([
    expect.stringMatching(/: (k3s, photos|photos, k3s)\.$/),
    expect.stringMatching(/: \/earlier\/pvc-3\.$/),
  ]);
});

test('a link among the volumes leads neither their files nor the replaced ones outside', async () => {
  const [source, volumes, outside, file] = ['source', 'volumes', 'outside', '0.tar'].map((name) =>
    join(directory, name),
  );
  for (const path of [join(source, 'pvc-1'), join(volumes, 'pvc-1'), outside]) mkdirSync(path, { recursive: true });
  const unpack = () => unpackVolumes(volumes, (into) => extractVolumes(file, into, signal), signal);
  symlinkSync(outside, join(source, 'before-restore-now'));
  for (const names of [
    ['before-restore-now', 'pvc-1'],
    ['pvc-1', 'before-restore-now'],
  ]) {
    execFileSync('tar', ['-cf', file, '-C', source, ...names]);
    await unpack();
    await moveVolumesIn(volumes, 'now', () => {});
    expect(readdirSync(volumes, { withFileTypes: true }).filter((entry) => entry.isSymbolicLink())).toEqual([]);
    rmSync(join(volumes, 'before-restore-now'), { recursive: true });
  }
  execFileSync('tar', ['-rf', file, '-C', source, '--transform=s,^,before-restore-now/,', 'pvc-1']);
  await expect(unpack()).rejects.toMatchObject({ code: 'command-failed' });
  expect(readdirSync(outside)).toEqual([]);
});
