// These run as an ordinary user, whose state is in a temporary directory.
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import fc from 'fast-check';
import { afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { writeEntry } from '../../../src/distros/journal.ts';
import { openRecord } from '../../../src/distros/records.ts';
import { makeScratch, removeDeadScratch } from '../../../src/host/delete.ts';
import { linkBack, moveDirectory } from '../../../src/host/move.ts';
import { takeFingerprints, verifyKeptData } from '../../../src/kept-data/fingerprint.ts';
import { parseKept } from '../../../src/kept-data/kept-format.ts';
import { findVolumeData, listKept, readKept, unlistedEntries } from '../../../src/kept-data/kept-store.ts';
import { placeVolumes } from '../../../src/kept-data/placement.ts';
import { finishSetAside, setAsideStep } from '../../../src/kept-data/set-aside.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { admitTransactions } from '../../../src/target/transactions.ts';

const fixture = (format: number) =>
  fs.readFileSync(new URL(`../../fixtures/kept/format-${format}.json`, import.meta.url), 'utf8');
const ONE = JSON.parse(fixture(1));
const [ENTRY] = ONE.entries;
const K3S = { type: 'k3s', name: 'k3s' };
const { signal } = new AbortController();

let top: string;
const at = (path: string) => join(top, path);
const inVolumes = (path: string) => at(`slipway/volumes/k3s/${path}`);
function write(path: string, text = path) {
  fs.mkdirSync(dirname(path), { recursive: true });
  fs.writeFileSync(path, text);
}
const keep = (name: string, fields = {}) =>
  write(at(`slipway/kept/${name}.json`), JSON.stringify({ ...ONE, ...fields }));

beforeEach(() => {
  top = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), 'slipway-test-')));
  vi.spyOn(process, 'getuid').mockReturnValue(1000);
  for (const name of ['XDG_STATE_HOME', 'XDG_CACHE_HOME']) vi.stubEnv(name, top);
});
afterEach(() => {
  vi.restoreAllMocks();
  vi.unstubAllEnvs();
  fs.rmSync(top, { recursive: true });
});

describe('the list', () => {
  test.for([1, 2])('format %i is read completely', (format) => {
    expect(parseKept(fixture(format), 'the fixture')).toEqual(JSON.parse(fixture(format)));
  });

  test('one that is damaged, newer, edited, or names a path outside its directory is refused', () => {
    const changed = (fields: object) => JSON.stringify({ ...ONE, ...fields });
    expect(() => parseKept(fixture(1).slice(0, 200), 'it')).toThrow('damaged');
    expect(() => parseKept(changed({ format: 3 }), 'it')).toThrow('newer Slipway');
    for (const fields of [
      ...['..', '../etc', ''].map((entry) => ({ entries: [entry] })),
      { volumes: [{ ...ONE.volumes[0], folder: '../../etc' }] },
      { volumes: [{ ...ONE.volumes[0], folder: '/etc' }] },
      { volumes: [{ volume: { ...ONE.volumes[0].volume, spec: { hostPath: { path: 5 } } } }] },
      { settings: { podCidr: 5 } },
      { cluster: { type: 'foo', name: 'k3s' } },
    ])
      expect(() => parseKept(changed(fields), 'it'), JSON.stringify(fields)).toThrow('damaged');
  });

  test('a copy, which would own the same directories, is refused', async () => {
    for (const name of ['k3s', 'copy']) keep(name);
    await expect(listKept()).rejects.toMatchObject({
      code: 'kept-data-unreadable',
      message: expect.stringContaining('copy.json'),
    });
  });

  test('the two lists of an interrupted --fresh are one set, which no install reattaches', async () => {
    const aside = `${ENTRY}.kept-20261225120000`;
    write(inVolumes(`${ENTRY}/file`), 'rows');
    keep('k3s');
    keep('k3s.20261225120000', { reattach: false, entries: [aside], volumes: [{ ...ONE.volumes[0], folder: aside }] });
    expect(await readKept('k3s')).toBeUndefined();
    expect(await unlistedEntries('k3s')).toEqual([]);
    const [set] = await listKept();
    expect(await findVolumeData(set, set.volumes[0])).toBe(inVolumes(ENTRY));
    await finishSetAside(set, signal);
    expect(fs.readdirSync(at('slipway/kept'))).toEqual(['k3s.20261225120000.json']);
    expect(fs.readFileSync(inVolumes(`${aside}/file`), 'utf8')).toBe('rows');
  });
});

describe('kept data is verified', () => {
  const check = (set, skipCheck = []) => verifyKeptData(set, resolveSettings({ skipCheck }), () => {});
  async function sealed() {
    keep('k3s');
    for (const name of ['rows', 'deep/index']) write(inVolumes(`${ENTRY}/${name}`), name);
    const set = await readKept('k3s');
    return { ...set, fingerprints: await takeFingerprints(set) };
  }

  test.for([
    ['missing', () => fs.rmSync(inVolumes(ENTRY), { recursive: true })],
    ['changed', () => fs.rmSync(inVolumes(`${ENTRY}/deep/index`))],
    ['changed', () => write(inVolumes(`${ENTRY}/rows`), 'ROWS')],
    ['empty', () => ['rows', 'deep'].map((name) => fs.rmSync(inVolumes(`${ENTRY}/${name}`), { recursive: true }))],
  ] as const)('and refused when it is %s, unless that is waived', async ([how, damage]) => {
    const set = await sealed();
    damage();
    await expect(check(set)).rejects.toMatchObject({
      code: 'kept-data-differs',
      evidence: expect.stringContaining(how),
    });
    await check(set, ['data.fingerprint']);
  });

  test('whatever its files are called', async () => {
    write(inVolumes(`${ENTRY}/rows`));
    fs.writeFileSync(Buffer.concat([Buffer.from(inVolumes(`${ENTRY}/caf`)), Buffer.from([0xe9])]), 'Latin-1');
    fs.symlinkSync('nowhere', inVolumes(`${ENTRY}/dangling`));
    await check(await sealed());
  });

  test('before it is moved aside, since a missing directory cannot be renamed', async () => {
    const step = setAsideStep(await sealed(), resolveSettings());
    write(inVolumes(`${ENTRY}/more`));
    expect(await step.inspect({})).toBe('needed');
    fs.rmSync(inVolumes(ENTRY), { recursive: true });
    await expect(step.inspect({})).rejects.toMatchObject({ code: 'kept-data-differs' });
  });

  test('and passes as a copy, or once pods may have written to it', async () => {
    const set = await sealed();
    fs.renameSync(inVolumes(ENTRY), at('old disk'));
    fs.cpSync(at('old disk'), inVolumes(ENTRY), { recursive: true });
    await check(set);
    write(inVolumes(`${ENTRY}/more`));
    await expect(check(set)).rejects.toThrow();
    await check({ ...set, transaction: { kind: 'reattach' } });
  });
});

describe('a move', () => {
  /** What is on the disk at each point at which a move across file systems can stop. */
  const POINTS = {
    'before it': { from: 'all' },
    'amid the copy': { from: 'all', 'to.partial': 'half' },
    'with the source renamed': { 'from.moved': 'all', 'to.partial': 'all' },
    'amid the deletion of the source': { 'from.moved': 'half', to: 'all' },
    'after it': { to: 'all' },
    'with a directory that the kubelet made since': { to: 'all', 'from/empty': undefined },
  };
  const lay = (directories: object) => {
    for (const [name, text] of Object.entries(directories))
      text ? write(at(`${name}/file`), text) : fs.mkdirSync(at(name), { recursive: true });
  };

  test.for(Object.entries(POINTS))(
    'that stopped %s is finished, or undone, with no copy left',
    async ([, directories]) => {
      lay(directories);
      await linkBack(at('from'), at('to'), signal);
      expect(fs.readFileSync(at('from/file'), 'utf8')).toBe('all');
      expect(fs.readdirSync(top).filter((name) => name.includes('.'))).toEqual([]);
      await moveDirectory(at('from'), at('to'), signal);
      for (const name of ['from', 'to']) fs.rmSync(at(name), { recursive: true, force: true });

      lay(directories);
      await moveDirectory(at('from'), at('to'), signal);
      expect(fs.readdirSync(top)).toEqual(['to']);
      expect(fs.readFileSync(at('to/file'), 'utf8')).toBe('all');
    },
  );

  test('with files at both ends is refused, and both are kept', async () => {
    lay({ from: 'new', to: 'old' });
    for (const move of [moveDirectory, linkBack])
      await expect(move(at('from'), at('to'), signal)).rejects.toMatchObject({ code: 'volume-conflict' });
    expect(['from', 'to'].map((name) => fs.readFileSync(at(`${name}/file`), 'utf8'))).toEqual(['new', 'old']);
  });
});

test('only volumes that would be deleted are moved, and volumes that overlapped still overlap', async () => {
  const directories = [
    'k3s/storage',
    'k3s/storage/a',
    'k3s/storage/a/b',
    'k3s/storage/c',
    'k3s/agent/x',
    'k3s/agent/x/y',
    'k3s/mine',
    'alias/a',
  ];
  const site = { key: 'k3s', settings: resolveSettings({ dataDir: at('k3s'), keepData: true }) };
  const erases = (path: string) => /\/k3s\/(storage|agent)(\/|$)/.test(path);
  const check = async (chosen: string[]) => {
    for (const name of ['k3s', 'alias', 'slipway']) fs.rmSync(at(name), { recursive: true, force: true });
    for (const name of ['v0', 'a']) write(inVolumes(`${name}/of-another-volume`));
    fs.mkdirSync(at('k3s/storage'), { recursive: true });
    fs.symlinkSync(at('k3s/storage'), at('alias'));
    for (const [index, name] of chosen.entries()) write(at(`${name}/v${index}`));
    const filesIn = (path: string) => fs.readdirSync(path, { recursive: true }).sort();
    const before = chosen.map((name) => filesIn(at(name)));

    const found = chosen.map((name, index) => ({
      volume: { metadata: { name: `v${index}` }, spec: { hostPath: { path: at(name) } } },
    }));
    const { volumes, moves } = await placeVolumes({ distro: {}, site, erases }, found, []);
    for (const { from, to } of moves) await moveDirectory(from, inVolumes(to), signal);
    for (const name of ['storage', 'agent']) fs.rmSync(at(`k3s/${name}`), { recursive: true, force: true });
    const now = volumes.map(({ folder, onHost }) => onHost ?? inVolumes(folder));
    expect(now.map(filesIn)).toEqual(before);
    expect(now.map((path) => path === at('k3s/mine'))).toEqual(chosen.map((name) => name === 'k3s/mine'));
  };
  const drawn = fc.array(fc.constantFrom(...directories), { maxLength: 5 });
  await fc.assert(fc.asyncProperty(drawn, check), { seed: Number(process.env.SLIPWAY_TEST_SEED ?? 1), numRuns: 60 });
});

test.for([
  ['', { onHost: '/etc' }, []],
  ['files', { onHost: undefined }, ['pg']],
])('a mount of one node keeps a volume only if another has no files there: %j', async ([inWorker, placed, lost]) => {
  const binds = [{ node: 'one', source: '/etc', destination: '/pg' }];
  const nodes = { running: ['one', 'two'], binds, look: async (node: string) => (node === 'two' ? inWorker : 'files') };
  const site = { key: 'kind-test', settings: resolveSettings({ keepData: true }) };
  const found = [{ volume: { metadata: { name: 'pg' }, spec: { hostPath: { path: '/pg' } } } }];
  const { volumes, moves, unkeepable } = await placeVolumes({ distro: {}, site, nodes, erases: () => true }, found, []);
  expect([{ onHost: volumes[0].onHost }, [...unkeepable.keys()], moves]).toEqual([placed, lost, []]);
});

describe('an open transaction', () => {
  const INTENTS = ['look', 'change', 'install', 'upgrade', 'restore', 'uninstall', 'keep', 'erase'];
  async function admitted(isThere = true) {
    const receipt = await openRecord(K3S);
    const results = await Promise.allSettled(INTENTS.map((intent) => admitTransactions({ intent }, receipt, isThere)));
    for (const { reason } of results.filter(({ reason }) => reason)) expect(reason.fix).toMatch(/`slipway \w+/);
    return INTENTS.filter((_, index) => results[index].status === 'fulfilled');
  }

  test('of --keep-data can be undone by an install only until the cluster is removed', async () => {
    await (await openRecord(K3S)).record({ kind: 'kept-data', id: 'cluster', scope: 'cluster' });
    keep('k3s');
    expect(await admitted()).toEqual(['look', 'install', 'keep', 'erase']);
    expect(await admitted(false)).toEqual(['look', 'keep', 'erase']);
    keep('k3s', { format: 2, transaction: { kind: 'keep', waiting: ['PersistentVolume earlier'] } });
    expect(await admitted()).toEqual(['look', 'install', 'keep']);
  });

  test('of a restore blocks all other commands once it has begun to replace data', async () => {
    const receipt = await openRecord(K3S);
    await writeEntry(receipt, 'restore', { stage: 'unpacking', volumeFolders: [] });
    expect(await admitted()).toEqual(INTENTS);
    await writeEntry(receipt, 'restore', { stage: 'replacing', volumeFolders: [] });
    expect(await admitted()).toEqual(['look', 'restore', 'erase']);
  });

  test("is not what an earlier Slipway's mark shows after k3s has been started again", async () => {
    const receipt = await openRecord(K3S);
    await receipt.begin('restore.data');
    expect(await admitted()).toEqual(INTENTS);
    await receipt.begin('cluster.start');
    expect(await admitted()).toEqual(['look', 'restore', 'erase']);
  });
});

test("a dead run's temporary directory is removed, but not a live run's or another tool's", async () => {
  vi.restoreAllMocks();
  vi.stubEnv('TMPDIR', top);
  const own = makeScratch(at('slipway-'));
  const [dead, ...others] = [
    'slipway-of-4194305-abcdef',
    `slipway-of-${process.ppid}-abcdef`,
    'notes-of-4194305-abcdef',
  ];
  for (const name of [dead, ...others]) write(at(`${name}/kubeconfig`));
  await removeDeadScratch();
  expect(fs.readdirSync(top).map(at).sort()).toEqual([own.path, ...others.map(at)].sort());
});
