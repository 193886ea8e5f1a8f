// What Slipway hands to k3s is read here by the stand-in's parser, which merges and refuses as k3s's does.
import { randomBytes } from 'node:crypto';
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { deflateRawSync } from 'node:zlib';
import { afterAll, afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { snapshotEtcd, unzipSnapshot } from '../../../src/backup/etcd-snapshot.ts';
import { placeRestoredOptions } from '../../../src/backup/restore/options.ts';
import { configFiles } from '../../../src/distros/k3s/config.ts';
import { optionsInForce } from '../../../src/distros/k3s/in-force.ts';
import { DROP_IN } from '../../../src/distros/k3s/layout.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { loadFlags, nodeTaints } from '../../lab/k3s/config.ts';
import { FLAGS, flagTable } from '../../lab/k3s/flags.ts';

const root = await vi.hoisted(async () => {
  const [{ mkdtempSync }, { tmpdir }] = [await import('node:fs'), await import('node:os')];
  return mkdtempSync(`${tmpdir()}/k3s-options-`);
});
vi.mock('../../../src/distros/k3s/layout.ts', async (original) => ({
  ...(await original()),
  CONFIG_DIRECTORY: root,
  DROP_IN_DIRECTORY: `${root}/config.yaml.d`,
  DROP_IN: `${root}/config.yaml.d/50-slipway.yaml`,
  binary: () => `${root}/k3s`,
  installedRole: () => undefined,
}));

const CONFIG = join(root, 'config.yaml');
const INTO = join(root, 'datastore');
const { signal } = new AbortController();

function freshHost(files = {}) {
  rmSync(root, { recursive: true });
  for (const directory of [`${CONFIG}.d`, INTO]) mkdirSync(directory, { recursive: true });
  for (const [name, text] of Object.entries(files)) writeFileSync(join(root, name), text);
}
beforeEach(() => freshHost());
afterEach(() => vi.unstubAllEnvs());
afterAll(() => rmSync(root, { recursive: true }));

describe('a snapshot', () => {
  const standIn = fileURLToPath(new URL('../../lab/k3s/snapshot-command.ts', import.meta.url));

  async function requestWith(config: string) {
    writeFileSync(CONFIG, config);
    const program = `#!${process.execPath}
      const { snapshotRequest } = await import(${JSON.stringify(standIn)});
      const request = snapshotRequest(process.argv.slice(4), ${JSON.stringify(CONFIG)});
      await Bun.write(request.dir + '/request', JSON.stringify(request));
      if (request.config) await Bun.write(${JSON.stringify(join(root, 'given.yaml'))}, Bun.file(request.config));`;
    writeFileSync(join(root, 'k3s'), program, { mode: 0o755 });
    await snapshotEtcd('/srv/k3s', INTO, signal);
    return JSON.parse(readFileSync(join(INTO, 'request'), 'utf8'));
  }

  test.each([
    'etcd-snapshot-dir: /srv/snapshots',
    'etcd-snapshot-compress: true\netcd-s3: true',
    'dir: /srv/snapshots\nsnapshot-compress: true\ns3: true',
    'etcd-server: https://other.example.com:6443\netcd-token: other',
  ])('is plain, local and of this server, with %j configured', async (config) => {
    const request = await requestWith(config);
    expect(request).toMatchObject({ 'data-dir': '/srv/k3s', 'etcd-server': 'https://127.0.0.1:6443' });
    expect([request['snapshot-compress'], request.s3, request['etcd-token']].filter(Boolean)).toEqual([]);
  });

  test("takes nothing from the file in the user's K3S_CONFIG_FILE", async () => {
    vi.stubEnv('K3S_CONFIG_FILE', CONFIG);
    expect((await requestWith('etcd-s3: true')).s3).toBeUndefined();
  });

  test.each([
    ['https-listen-port: 7443', 'https://127.0.0.1:7443'],
    ['bind-address: 192.0.2.7', 'https://192.0.2.7:6443'],
    ['bind-address: 0.0.0.0', 'https://127.0.0.1:6443'],
    ['bind-address: 2001:db8::7', 'https://[2001:db8::7]:6443'],
  ])('with %j is asked of %s', async (config, url) => {
    expect((await requestWith(config))['etcd-server']).toBe(url);
  });

  test('is asked of this server by the releases that call the flag `server`, also on one that joined', async () => {
    await requestWith('server: https://other.example.com:6443\nnode-name: two');
    const flags = loadFlags([], flagTable('server node-name'), () => false, join(root, 'given.yaml'));
    expect(flags).toMatchObject({ server: 'https://127.0.0.1:6443', 'node-name': 'two' });
  });
});

describe('a compressed snapshot', () => {
  /** 5,000 times "etcd", written by Go's archive/zip as k3s calls it: the header has no sizes. */
  const ZIP = Buffer.from(
    'UEsDBBQACAAIAAAAIVwAAAAAAAAAAAAAAAAWAAkAc2xpcHdheS1vbmUtMTc2NzIyNTYwMFVUBQABALlVaezDMQ0AAAgDMLGAA/xnMvb06P0sAAAAAAAAAAAAAAAAAAAAAAAAAH0JAAD//1BLBwjBu+ZsLQAAACBOAABQSwECFAAUAAgACAAAACFcwbvmbC0AAAAgTgAAFgAJAAAAAAAAAAAAAAAAAAAAc2xpcHdheS1vbmUtMTc2NzIyNTYwMFVUBQABALlVaVBLBQYAAAAAAQABAE0AAAB6AAAAAAA=',
    'base64',
  );
  const [HEADER, TRAILER] = [ZIP.subarray(0, 61), ZIP.subarray(106)];

  async function unzipped(bytes: Buffer, name = 'slipway-one.zip') {
    writeFileSync(join(INTO, name), bytes);
    await unzipSnapshot(INTO, signal);
    expect(readdirSync(INTO)).toEqual(['slipway-one']);
    return readFileSync(join(INTO, 'slipway-one'));
  }

  test('is replaced by its contents', async () => {
    expect((await unzipped(ZIP)).toString()).toBe('etcd'.repeat(5_000));
  });

  // Files are read in blocks of 64 KiB, and what follows the data may fall into the next one.
  test.each([65_500, 65_530, 3_000_000])('of %i bytes is whole', async (size) => {
    const data = randomBytes(size);
    expect((await unzipped(Buffer.concat([HEADER, deflateRawSync(data), TRAILER]))).equals(data)).toBe(true);
  });

  test('is distinguished from a plain one, which is kept', async () => {
    expect((await unzipped(Buffer.from('plain'), 'slipway-one')).toString()).toBe('plain');
  });

  test.each([0, 20, 40, 80])('that is cut at byte %i is refused', async (length) => {
    await expect(unzipped(ZIP.subarray(0, length))).rejects.toMatchObject({ code: 'archive-damaged' });
  });
});

describe('a restore on a fresh host', () => {
  const TAINT = 'dedicated=db:NoSchedule';

  function configure(given) {
    const settings = resolveSettings(given);
    const site = { settings, key: 'k3s', facts: {} };
    writeFileSync(DROP_IN, configFiles(site, { role: 'server' })[DROP_IN]);
    return settings;
  }
  function flags() {
    const all = loadFlags([], FLAGS.server, () => true, CONFIG);
    return { ...all, 'node-taint': nodeTaints(all).sort() };
  }

  /** Backs up a host with `settings` and the config.yaml `old`, and restores on one with the files `fresh`. */
  async function restore({ settings = {}, old = '', fresh = {}, overrides = {} }) {
    freshHost({ 'config.yaml': old });
    const saved = configure(settings);
    const k3s = { options: Object.fromEntries(await optionsInForce()) };
    freshHost(fresh);
    configure({ ...settings, ...overrides });
    await placeRestoredOptions(k3s, saved);
    const first = flags();
    // A run that was killed has left its files.
    await placeRestoredOptions(k3s, saved);
    expect(flags()).toEqual(first);
    return first;
  }

  test('passes k3s once what is in both the options and the settings', async () => {
    const settings = { nodeTaint: [TAINT], nodeLabel: ['tier=db'], publicAddress: 'api.example.com', ingress: false };
    const old = 'node-taint: [own:NoExecute]\nnode-label: own=1\ndisable: servicelb,local-storage';
    expect(await restore({ settings, old })).toMatchObject({
      'node-taint': [TAINT, 'own:NoExecute'],
      'node-label': ['own=1', 'tier=db'],
      'tls-san': ['api.example.com'],
      disable: ['servicelb', 'local-storage', 'traefik'],
    });
  });

  test('lets a setting that is set again replace the saved one', async () => {
    const restored = await restore({
      settings: { nodeTaint: [TAINT], nodeLabel: ['tier=db'], metricsServer: false, wireguard: true },
      old: 'node-taint: [own=1:NoExecute]',
      overrides: { nodeTaint: ['own=2:NoExecute'], nodeLabel: ['zone=b'], metricsServer: true, wireguard: false },
    });
    expect(restored).toMatchObject({ 'node-taint': ['own=2:NoExecute'], 'node-label': ['zone=b'] });
    expect([restored.disable, restored['flannel-backend']]).toEqual([undefined, undefined]);
  });

  test("adds to the lists in the host's own files", async () => {
    const old = 'tls-san: [old.example.com]\nkubelet-arg: ["eviction-hard=memory.available<1%,nodefs.available<2%"]';
    const fresh = { 'config.yaml': 'tls-san: [new.example.com]\nkubelet-arg: [max-pods=200]' };
    expect(await restore({ old, fresh })).toMatchObject({
      'tls-san': ['new.example.com', 'old.example.com'],
      'kubelet-arg': ['max-pods=200', 'eviction-hard=memory.available<1%,nodefs.available<2%'],
    });
  });

  test.each(['config.yaml', 'config.yaml.d/10-own.yaml', 'config.yaml.d/90-own.yaml'])(
    'repeats nothing that %s has too, which can still be edited',
    async (file) => {
      const own = `node-taint+: [${TAINT}]\netcd-snapshot-retention: 9`;
      expect((await restore({ old: own, fresh: { [file]: own } }))['node-taint']).toEqual([TAINT]);
      writeFileSync(join(root, file), 'etcd-snapshot-retention: 3');
      expect(flags()).toMatchObject({ 'node-taint': [], 'etcd-snapshot-retention': '3' });
    },
  );

  test("gives a taint once that both the host's config.yaml and the settings have", async () => {
    const restored = await restore({
      settings: { nodeTaint: [TAINT] },
      old: 'node-taint: [old:NoExecute]',
      fresh: {
        'config.yaml': 'node-taint: [dedicated=other:NoSchedule, dedicated=db:NoExecute]',
        'config.yaml.d/90-own.yaml': 'node-taint+: [late:NoExecute]',
      },
    });
    expect(restored['node-taint']).toEqual(['dedicated=db:NoExecute', TAINT, 'late:NoExecute', 'old:NoExecute']);
  });

  test("keeps the backup's value of an option that has only one, and its switches", async () => {
    const old = 'cluster-domain: shop.local\nsecrets-encryption: yes';
    expect(await restore({ old, fresh: { 'config.yaml': 'cluster-domain: other.local' } })).toMatchObject({
      'cluster-domain': 'shop.local',
      'secrets-encryption': true,
    });
  });
});
