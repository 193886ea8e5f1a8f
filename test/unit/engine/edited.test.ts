// Each stored file, with any one value replaced, is taken as far through the code that uses it as needs no host.
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import fc from 'fast-check';
import { afterAll, expect, test, vi } from 'vitest';
import { describeChanges } from '../../../src/actions/install-report.ts';
import { identityObject, lastVerified, recordedIdentity } from '../../../src/agent/identity.ts';
import { agentObjects } from '../../../src/agent/manifests.ts';
import { hostSpecInForce } from '../../../src/agent/runtimes/host.ts';
import { specOf } from '../../../src/agent/spec.ts';
import { recorded } from '../../../src/apps/framework/record.ts';
import { BACKUP, unpackBackup, verifyBackup } from '../../../src/backup/format.ts';
import { restoredOptions } from '../../../src/backup/restore/options.ts';
import { settingsToRestore } from '../../../src/backup/restore/restore-check.ts';
import { requireVolumeDirectories } from '../../../src/backup/volumes.ts';
import { fitCluster, withBundleVersions } from '../../../src/bundle/contents.ts';
import { BUNDLE, describeBundle, verifyBundle } from '../../../src/bundle/open.ts';
import { bundleSteps } from '../../../src/bundle/steps.ts';
import { completeSettings } from '../../../src/distros/complete.ts';
import { configFiles, dropInText } from '../../../src/distros/k3s/config.ts';
import { scriptEnvironment } from '../../../src/distros/k3s/script-environment.ts';
import { requireNextVersion } from '../../../src/distros/k3s/version-skew.ts';
import { DISTROS } from '../../../src/distros/list.ts';
import { keyOf } from '../../../src/distros/records.ts';
import { userEntries } from '../../../src/distros/user-kubeconfig.ts';
import { removeKubectlSteps } from '../../../src/distros/user-kubectl.ts';
import { toSlipwayError } from '../../../src/engine/errors.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { parseReceipt } from '../../../src/engine/receipt-format.ts';
import { listMembers, readArchive, unpackInto, writeArchive } from '../../../src/host/archive.ts';
import { exists } from '../../../src/host/files.ts';
import { undoFixes } from '../../../src/preflight/undo.ts';
import { resolveSettings, toRemember } from '../../../src/settings/resolve.ts';
import { storedSettings } from '../../../src/settings/stored.ts';
import { selectCluster } from '../../../src/target/select.ts';
import { server } from '../preflight/hosts.ts';
import { check, factsOf } from '../preflight/machine.ts';

// The steps that take a fix back are run too. Nothing is started or changed, and their arguments must only be usable.
vi.mock('../../../src/host/exec.ts', async (original) => {
  const real = await original<typeof import('../../../src/host/exec.ts')>();
  const exec = async (argv: string[]) => {
    if (argv.some((word) => word.includes('\0'))) throw new TypeError('No program can take this');
    return { code: 0, stdout: '', stderr: '' };
  };
  return { ...real, exec, run: exec, which: (program: string) => program };
});
vi.mock('../../../src/host/files.ts', async (original) => {
  const real = await original<typeof import('../../../src/host/files.ts')>();
  return { ...real, removeFile: real.exists, removeIfEmpty: real.exists, writeAtomically: real.exists };
});

const { signal } = new AbortController();
const fixture = (name: string) => join(import.meta.dirname, '../../fixtures', name);
const facts = await factsOf(server);
const top = mkdtempSync(join(tmpdir(), 'edited-'));
afterAll(() => rmSync(top, { recursive: true }));

const ODD = [
  undefined,
  null,
  true,
  5,
  -1.5,
  '',
  'foo',
  'kind',
  'host',
  'v1x',
  'v01.2.3',
  '/a\0b',
  `/${'x'.repeat(300)}`,
];
const SHAPES = [[], ['foo'], [5], [null], {}, { toString: 1 }];

function pathsIn(value: unknown, at: string[] = []): string[][] {
  const inner = Object.entries(typeof value === 'object' ? (value ?? {}) : {});
  return inner.flatMap(([key, each]) => [[...at, key], ...pathsIn(each, [...at, key])]);
}

/** Every place gets every odd value, and then random ones. `use` may throw any error but `internal-error`. */
async function forEachEdit(sound: object, use: (text: string) => Promise<unknown>) {
  await use(JSON.stringify(sound));
  const paths = pathsIn(sound);
  const examples = paths.flatMap((at) => [...ODD, ...SHAPES].map((value): [string[], unknown] => [at, value]));
  const property = fc.asyncProperty(fc.constantFrom(...paths), fc.jsonValue({ maxDepth: 2 }), async (at, value) => {
    const edited = structuredClone(sound);
    at.slice(0, -1).reduce((holder, key) => holder[key], edited)[at.at(-1)] = value;
    await use(JSON.stringify(edited)).catch((error) => {
      if (toSlipwayError(error).code === 'internal-error') throw error;
    });
  });
  await fc.assert(property, { seed: 13, examples, numRuns: examples.length + 300 });
}

/** One of every type that is remembered, and all that are parsed again where they are used. */
const MORE_SETTINGS = {
  apiUrl: 'https://api.example.com',
  agentImage: 'example.com/agent:main',
  agentPort: 8081,
  agentVia: 'helm',
  kubernetesVersion: 'v1.34.3+k3s1',
  serviceCidr: '10.45.0.0/16',
  dataDir: '/srv/k3s',
  nodeName: 'web-1',
  nodeIp: '192.0.2.7',
  publicAddress: 'k3s.example.com',
  server: 'https://192.0.2.1:6443',
  nodeLabel: ['disk=ssd'],
  registryMirror: 'https://registry.example.com',
};

const usable = new Set<string>();
async function useSettings(given: object, remembered = {}) {
  if (usable.has(JSON.stringify([given, remembered]))) return;
  const settings = completeSettings('k3s', resolveSettings(given, remembered), facts);
  const site = { name: 'k3s', key: 'k3s', settings, facts };
  describeChanges({ settings, previous: remembered });
  configFiles(site, { role: 'server' });
  scriptEnvironment(site);
  agentObjects({ ...specOf(settings), token: 'token' });
  await exists(join(settings.dataDir, 'server/token'));
  await check(server, settings);
  // What this run would store must open again.
  expect(storedSettings.safeParse(toRemember(settings, 'host')).success).toBe(true);
  usable.add(JSON.stringify([given, remembered]));
}

const RECEIPT = JSON.parse(readFileSync(fixture('receipt/format-1.json'), 'utf8'));
const open = (text: string, cluster) =>
  Receipt.open({ where: 'the test', read: async () => text, write: async () => {}, remove: async () => {} }, cluster);
const made = (kind: string, id: string, details: object) => ({ kind, id, scope: 'host', details });
writeFileSync(join(top, 'cmdline.txt'), 'rootwait cgroup_memory=1\n');

const ON_HOST = {
  ...RECEIPT,
  settings: { ...RECEIPT.settings, ...MORE_SETTINGS },
  made: [
    ...RECEIPT.made,
    made('agent-identity', 'pipeops-agent', { namespace: 'pipeops-system', data: { agent_id: 'agent-1' } }),
    made('agent-identity', 'host', { agentId: 'agent-1' }),
    made('kubectl', join(top, 'kubectl'), { sha256: 'a'.repeat(64), madeFolders: [join(top, 'bin')] }),
    made('ufw-rule', 'pods', { rule: ['allow', 'from', '10.44.0.0/16'] }),
    made('firewalld-rule', 'pods', { rule: { zone: 'trusted', type: 'source', value: '10.44.0.0/16' } }),
    made('boot-service', 'slipway-kmsg', { init: 'systemd' }),
    made('boot-line', join(top, 'cmdline.txt'), { old: 'rootwait\n', added: ['cgroup_memory=1'] }),
  ],
};

test("a host's receipt", { timeout: 120_000 }, async () => {
  vi.stubEnv('XDG_STATE_HOME', top);
  const K3S = { type: 'k3s', name: 'k3s' };
  expect((await open(JSON.stringify(ON_HOST), K3S)).state).toBe('read');
  await forEachEdit(ON_HOST, async (text) => {
    const receipt = await open(text, K3S);
    expect(keyOf(selectCluster(resolveSettings(), [receipt.cluster]))).toBe('k3s');
    const { dataDir } = receipt.find('cluster', 'k3s')?.details ?? {};
    await useSettings({}, { ...receipt.settings, ...(dataDir && { dataDir }) });
    for (const path of [...userEntries(receipt).map(({ file }) => file), ...receipt.made('file').map(({ id }) => id)])
      await exists(path);
    const identity = recordedIdentity(receipt);
    if (identity)
      expect(Object.values(identityObject(identity).data).filter((id) => typeof id !== 'string')).toEqual([]);
    expect(hostSpecInForce({ receipt, previous: receipt.settings }).agentId).toBeTypeOf('string');
    for (const step of [...undoFixes(receipt), ...(await removeKubectlSteps(receipt))])
      await step.apply({ signal, receipt });
  });
});

test("a cluster's receipt", { timeout: 120_000 }, async () => {
  const { details } = JSON.parse(readFileSync(fixture('apps/record-1.json'), 'utf8'));
  const inCluster = {
    ...RECEIPT,
    made: [
      { kind: 'cluster', id: 'k3s', scope: 'cluster' },
      made('agent', 'pipeops-system', { revision: 'abc', clusterId: 'cluster-1' }),
      made('app', 'kubenest', details),
    ],
  };
  const fromElsewhere = { type: 'existing', name: 'existing', uid: RECEIPT.cluster.uid };
  expect((await open(JSON.stringify(inCluster), fromElsewhere)).state).toBe('read');
  await forEachEdit(inCluster, async (text) => {
    const receipt = await open(text, fromElsewhere);
    expect(['existing', ...Object.keys(DISTROS)]).toContain(receipt.cluster.type);
    await useSettings({}, receipt.settings);
    const verified = await lastVerified({ receipt: async () => receipt }, 'pipeops-system');
    expect([verified.revision ?? '', verified.clusterId ?? ''].map((each) => typeof each)).toEqual([
      'string',
      'string',
    ]);
    recorded(receipt, 'app');
  });
});

test('a value that is nested too deeply for the stack is damage too', () => {
  const deep = JSON.stringify({ ...RECEIPT, settings: { later: 'DEEP' } });
  for (const depth of [20_000, 200_000])
    expect(parseReceipt(deep.replace('"DEEP"', '['.repeat(depth) + ']'.repeat(depth)), 'the test')).toBeUndefined();
});

/** The fixture's manifest, and a function that writes the fixture again with another one and any further members. */
async function unpacked(kind) {
  const directory = mkdtempSync(join(top, 'members-'));
  const manifest = await readArchive(fixture(`${kind.what}/format-1.tar.gz`), kind, signal, unpackInto(directory));
  const members = manifest.files.map(({ name }) => ({ name, file: join(directory, name) }));
  const path = `${directory}.tar.gz`;
  const write = async (text: string, more = []) => {
    await writeArchive(path, [{ name: kind.manifestName, text }, ...members, ...more], { signal });
    return path;
  };
  return { manifest, write };
}

test('a backup', { timeout: 120_000 }, async () => {
  const { manifest, write } = await unpacked(BACKUP);
  await forEachEdit({ ...manifest, settings: { ...manifest.settings, ...MORE_SETTINGS } }, async (text) => {
    // One that does not parse is refused as damaged, which other tests show.
    if (!BACKUP.parse(text)) return;
    const { backup } = await verifyBackup(await write(text), signal);
    if (backup.identity) identityObject(backup.identity);
    if (!backup.k3s) return useSettings(toRemember(resolveSettings({}, backup.settings), 'cluster'));
    await useSettings(settingsToRestore(backup, backup.k3s));
    await exists(resolveSettings({}, backup.settings).dataDir);
    Object.values(restoredOptions(backup.k3s, resolveSettings({}, backup.settings))).map(dropInText);
    await requireVolumeDirectories(backup, manifest.k3s.volumeFolders);
    requireNextVersion(manifest.k3s.version, backup.k3s.version);
  });
});

test('a backup that names another datastore than it contains is refused, since k3s would start empty', async () => {
  const { manifest, write } = await unpacked(BACKUP);
  const path = await write(JSON.stringify({ ...manifest, k3s: { ...manifest.k3s, datastore: 'etcd' } }));
  await expect(verifyBackup(path, signal)).rejects.toMatchObject({ code: 'archive-damaged' });
});

test.each(['k3s/token/below', 'k3s', 'x'.repeat(300)])('a member with an impossible path (%#)', async (name) => {
  const { manifest, write } = await unpacked(BACKUP);
  const more = [{ name, text: 'x' }];
  const path = await write(
    JSON.stringify({ ...manifest, files: [...manifest.files, ...(await listMembers(more, signal))] }),
    more,
  );
  const restoring = verifyBackup(path, signal).then((verified) => unpackBackup(verified, `${path}.out`, signal));
  await expect(restoring).rejects.toMatchObject({ code: 'archive-damaged' });
});

test('a bundle', { timeout: 120_000 }, async () => {
  const { manifest, write } = await unpacked(BUNDLE);
  const whole = { ...manifest, kubectl: 'v1.35.0', agent: { ...manifest.agent, release: 'v0.0.238' }, apps: ['kleym'] };
  await forEachEdit(whole, async (text) => {
    if (!BUNDLE.parse(text)) return;
    const path = await write(text);
    const bundle = await verifyBundle(path, signal);
    describeBundle(bundle);
    const given = withBundleVersions(bundle, { agentVia: 'manifest' });
    const settings = resolveSettings(given);
    await useSettings(given);
    for (const step of Object.values(bundleSteps(path, bundle, { settings, facts }))) await step.inspect();
    await fitCluster(bundle, settings, { isNew: true, ours: true });
    requireNextVersion(manifest.k3s, bundle.k3s);
  });
});
