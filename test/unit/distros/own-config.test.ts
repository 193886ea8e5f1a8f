// What k3s would run with is judged by the stand-in's parser, which shares no code with Slipway's.

import { once } from 'node:events';
import { mkdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { networkInterfaces } from 'node:os';
import { dirname, join } from 'node:path';
import fc from 'fast-check';
import { afterAll, afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { parse, stringify } from 'yaml';
import { isAskedFor } from '../../../src/addons/addon.ts';
import { TRAEFIK } from '../../../src/addons/essentials.ts';
import { datastoreKind } from '../../../src/backup/datastore.ts';
import { completeSettings } from '../../../src/distros/complete.ts';
import { configFiles, k3sQuirks } from '../../../src/distros/k3s/config.ts';
import { datastoreAtRemoval, externalDatastore } from '../../../src/distros/k3s/external-datastore.ts';
import { sourcedOptions } from '../../../src/distros/k3s/in-force.ts';
import { joinSteps } from '../../../src/distros/k3s/join/steps.ts';
import { k3s } from '../../../src/distros/k3s/k3s.ts';
import { DROP_IN } from '../../../src/distros/k3s/layout.ts';
import { markChanges, withoutExternalAddress } from '../../../src/distros/k3s/node-marks.ts';
import { configStatus } from '../../../src/distros/k3s/option-checks.ts';
import { isK3sOption } from '../../../src/distros/k3s/option-sources.ts';
import { startTimeoutMs } from '../../../src/distros/k3s/start.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { childEnvironment } from '../../../src/host/environment.ts';
import { checkHost } from '../../../src/preflight/host.ts';
import { toRemember } from '../../../src/settings/resolve.ts';
import { layerSettings, readHostSettings } from '../../../src/target/host-settings.ts';
import { commaList, loadFlags, nodeTaints } from '../../lab/k3s/config.ts';
import { FLAGS } from '../../lab/k3s/flags.ts';
import { dataOn, server } from '../preflight/hosts.ts';
import { factsOf } from '../preflight/machine.ts';

const { root, host } = await vi.hoisted(async () => {
  const [{ mkdtempSync }, { tmpdir }] = [await import('node:fs'), await import('node:os')];
  return { root: mkdtempSync(`${tmpdir()}/own-config-`), host: { role: undefined, startedAt: undefined } };
});
vi.mock('../../../src/distros/k3s/layout.ts', async (original) => ({
  ...(await original()),
  CONFIG_DIRECTORY: root,
  DROP_IN_DIRECTORY: `${root}/config.yaml.d`,
  DROP_IN: `${root}/config.yaml.d/50-slipway.yaml`,
  JOIN_DROP_IN: `${root}/config.yaml.d/51-slipway-join.yaml`,
  JOIN_TOKEN_FILE: `${root}/slipway-join-token`,
  REGISTRIES: `${root}/slipway-registries.yaml`,
  USERS_REGISTRIES: `${root}/registries.yaml`,
  REGISTRY_CA: `${root}/slipway-ca.crt`,
  NODE_ID_FILE: `${root}/id`,
  binary: () => `${root}/k3s`,
  serviceFile: () => `${root}/k3s.service`,
  installedRole: () => host.role,
  usesOpenRc: () => !!host.openRc,
  environmentFile: () => `${root}/k3s.env`,
}));
vi.mock('../../../src/distros/k3s/service.ts', async (original) => ({
  ...(await original()),
  serviceState: async () => ({ active: true, restarts: 0, startedAt: host.startedAt }),
}));

const CONFIG = join(root, 'config.yaml');
const LATER = 'config.yaml.d/90-own.yaml';
const { signal } = new AbortController();
const facts = await factsOf(server, { addresses: ['eth0 10.0.1.20/24', 'eth1 10.0.2.20/24', 'vpn0 100.64.0.7/32'] });
let receipt: Receipt;

function write(files: Record<string, string | undefined>) {
  for (const [name, text] of Object.entries(files)) {
    const path = name.startsWith(root) ? name : join(root, name);
    mkdirSync(dirname(path), { recursive: true });
    if (text === undefined) rmSync(path, { force: true });
    else writeFileSync(path, text);
  }
}
function freshHost(files = {}) {
  rmSync(root, { recursive: true, force: true });
  Object.assign(host, { role: undefined, startedAt: undefined, openRc: false });
  receipt = Receipt.unsaved();
  write(files);
}
beforeEach(() => freshHost());
afterEach(() => vi.unstubAllEnvs());
afterAll(() => rmSync(root, { recursive: true, force: true }));

async function siteWith(overrides = {}, intent = 'install') {
  const onHost = await readHostSettings({ overrides, signal, intent }, 'k3s', receipt);
  return { name: 'k3s', key: 'k3s', facts, receipt, settings: completeSettings('k3s', layerSettings(onHost), facts) };
}
const running = () => loadFlags([], FLAGS.server, () => false, CONFIG);
const troubling = (findings) => findings.filter(({ level }) => level !== 'pass');

/** Plans an install and writes its files. */
async function install(overrides = {}, scope = {}) {
  const site = await siteWith(overrides);
  const findings = await k3s.create(site).check({ online: false, monitoring: false, ...scope }, signal);
  write(configFiles(site, { role: 'server' }));
  await receipt.remember(toRemember(site.settings, 'host'));
  host.role = 'server';
  return { ...site, findings: troubling(findings), flags: running(), dropIn: parse(readFileSync(DROP_IN, 'utf8')) };
}
/** As if k3s had been started before the files were last written. */
const editedSinceStart = () => Object.assign(host, { startedAt: Date.now() - 60_000 });
const values = (name: string) =>
  sourcedOptions()
    .get(name)
    ?.map(({ value }) => value);

describe("k3s's rules", () => {
  test('every occurrence of a repeated key is used, and only the first document is read', () => {
    write({ 'config.yaml': 'node-label: [a=1]\nnode-label+: b=2\nnode-label+: [c=3]\nd: /a\nd: /b\n---\nd: /c' });
    expect([values('node-label'), values('data-dir')]).toEqual([['a=1', 'b=2', 'c=3'], ['/b']]);
  });

  test('values are YAML 1.1, and drop-ins are read in order of name', () => {
    write({
      'config.yaml':
        'selinux: yes\nwrite-kubeconfig-mode: 0644\ndisable: traefik, servicelb\ntoken: 12345678901234567890',
      'config.yaml.d/b.YML': 'disable+: [coredns]',
      'config.yaml.d/a.yaml.bak': 'disable: []',
    });
    expect(['selinux', 'write-kubeconfig-mode', 'disable', 'token'].map(values)).toEqual([
      ['true'],
      ['420'],
      ['traefik', 'servicelb', 'coredns'],
      ['12345678901234567890'],
    ]);
    expect(sourcedOptions().get('disable').at(-1).source).toBe(join(root, 'config.yaml.d/b.YML'));
  });

  test('a file takes precedence over a variable, and the command line replaces single values and adds to lists', () => {
    host.role = 'server';
    write({
      'config.yaml': 'node-name: file\ndisable: [traefik]\nsnapshotter: native',
      'k3s.service': `[Service]\nEnvironmentFile=-${root}/%N.env\nExecStart=/bin/k3s server '--debug'\n`,
      'k3s.env': "K3S_NODE_NAME='variable'\nK3S_KUBECONFIG_MODE='644'\nEXTRA=\"--disable servicelb\"\n",
      'k3s.service.d/own.conf': `[Service]\n# ExecStart=no\nEnvironment="K3S_RESOLV_CONF=/a b" K3S_KUBECONFIG_MODE=600\nExecStart=\nExecStart=/bin/k3s server \\\n -d /srv/k3s $EXTRA --snapshotter=stargz\n`,
    });
    const names = ['node-name', 'disable', 'snapshotter', 'write-kubeconfig-mode', 'resolv-conf', 'data-dir', 'debug'];
    expect(names.map((name) => values(name)?.join())).toEqual([
      ...['file', 'traefik,servicelb', 'stargz', '644', '/a b', '/srv/k3s'],
      undefined,
    ]);
  });

  test("a component's argument on the command line is not mistaken for a flag of k3s", () => {
    host.role = 'server';
    write({ 'k3s.service': "[Service]\nExecStart=/bin/k3s server '--kubelet-arg' '--node-ip=::' --debug\n" });
    expect(['kubelet-arg', 'node-ip', 'debug'].map(values)).toEqual([['--node-ip=::'], undefined, ['true']]);
  });

  test("systemd takes spaces around a variable's equals sign, and a comment in any encoding", () => {
    host.role = 'server';
    write({ 'k3s.service': `[Service]\nEnvironmentFile=${root}/k3s.env\n` });
    writeFileSync(join(root, 'k3s.env'), Buffer.from('# für k3s\r\nK3S_NODE_NAME = one \r\n', 'latin1'));
    expect(values('node-name')).toEqual(['one']);
  });

  test('a config.yaml that is not UTF-8 stops an install, which would overrule all of it', async () => {
    write({ 'config.yaml': '' });
    writeFileSync(CONFIG, Buffer.from('\ufeffdata-dir: /srv/k3s', 'utf16le'));
    await expect(siteWith()).rejects.toMatchObject({ code: 'file-invalid', fix: expect.stringContaining('UTF-8') });
  });

  test("OpenRC's shell takes a comment after a variable", () => {
    Object.assign(host, { role: 'server', openRc: true });
    write({ 'k3s.env': "export K3S_NODE_NAME='one' # checked\nK3S_RESOLV_CONF='/a #b'\n" });
    expect(['node-name', 'resolv-conf'].map(values)).toEqual([['one'], ['/a #b']]);
  });

  test.each([
    ['```yaml\ndebug: true\n```', 'line 1: this is a Markdown fence'],
    ['debug: true\nnode-name:\u00a0one\nselinux: true', 'line 2: it has a no-break space'],
  ])('the cause is named in the pasted %j', async (text, cause) => {
    write({ 'config.yaml': text });
    await expect(siteWith()).rejects.toThrow(cause);
  });

  test('a relative data-dir starts at the root, as the service does', async () => {
    write({ 'config.yaml': 'data-dir: srv/k3s' });
    expect(await install()).toMatchObject({ settings: { dataDir: '/srv/k3s' }, findings: [] });
  });

  test('a map in --distro-config is refused with its line', async () => {
    write({ 'distro.yaml': 'debug: true\ntls-san:\n  - fd00::' });
    await expect(install({ distroConfig: join(root, 'distro.yaml') })).rejects.toThrow(/line 2: tls-san/);
  });

  test('K3S_CONFIG_FILE moves the file and its drop-ins, which stops an install', async () => {
    write({
      'k3s.service.d/own.conf': `[Service]\nEnvironment=K3S_CONFIG_FILE=${root}/other.yaml\n`,
      'config.yaml': 'node-name: unread',
      'other.yaml.d/a.yaml': 'node-name: read',
    });
    expect(values('node-name')).toEqual(['read']);
    expect((await install()).findings).toContainEqual(expect.objectContaining({ id: 'k3s.config', level: 'fail' }));
  });

  test("every option of the stand-in is known as k3s's", () => {
    expect([...FLAGS.server.keys(), ...FLAGS.agent.keys()].filter((name) => !isK3sOption(name))).toEqual([]);
  });

  test('empty values decide nothing', async () => {
    write({ 'config.yaml': 'node-ip:\ndata-dir:\nnode-name: ""\ntls-san:\n' });
    expect(await install()).toMatchObject({
      findings: [],
      flags: { 'node-ip': ['10.0.1.20'], 'data-dir': '/var/lib/rancher/k3s', 'tls-san': ['10.0.1.20'] },
    });
  });

  test.each([
    'node-ip: [oops',
    'node-ip: eth0',
    'node-name: my_node',
    'cluster-cidr: 10.42/16',
    'server: host:6443',
    'just text',
    'kube-apiserver-arg:\n- oidc-groups-prefix=oidc:',
    'node-label: {tier: web}',
  ])('%j stops an install, but not a read-only command or a removal', async (text) => {
    write({ 'config.yaml': text });
    await expect(siteWith()).rejects.toMatchObject({
      code: 'file-invalid',
      message: expect.stringContaining(CONFIG),
    });
    for (const intent of ['look', 'erase']) expect((await siteWith({}, intent)).settings.nodeIp).toBe('10.0.1.20');
  });
});

describe('the drop-in', () => {
  const OWN = { 'flannel-iface': 'vpn0', 'write-kubeconfig-mode': '0644', 'default-local-storage-path': '/srv/v' };

  test('contains no option that the user has set', async () => {
    const own = { ...OWN, 'node-name': 'Mine', 'cluster-cidr': '10.60.0.0/16', 'cluster-init': true };
    write({ 'config.yaml': stringify(own) });
    const { findings, flags, dropIn, settings } = await install();
    expect(findings).toEqual([]);
    expect(flags).toMatchObject(OWN);
    expect(Object.keys(dropIn).filter((key) => key in own)).toEqual([]);
    expect(settings).toMatchObject({ nodeName: 'mine', podCidr: '10.60.0.0/16', clusterInit: true });
  });

  test("the node's address follows the user's flannel-iface", async () => {
    const [name] = Object.entries(networkInterfaces()).find(([, all]) => all[0].address === '127.0.0.1');
    write({ 'config.yaml': `flannel-iface: ${name}` });
    expect((await siteWith()).settings.nodeIp).toBe('127.0.0.1');
  });

  test("the user's value takes precedence over a workaround for the host", async () => {
    write({ 'config.yaml': 'snapshotter: stargz\nkube-proxy-arg: [conntrack-max-per-core=7]' });
    const config = { snapshotter: 'native', 'kube-proxy-arg': ['conntrack-max-per-core=0'], selinux: true };
    write(configFiles(await siteWith(), { role: 'server', config }));
    expect(running()).toMatchObject({
      snapshotter: 'stargz',
      'kube-proxy-arg': ['conntrack-max-per-core=7'],
      selinux: true,
    });
  });

  test('a flag overrules under the same spelling, and says so', async () => {
    write({ 'config.yaml': 'd: /srv/one\nflannel-backend: wireguard-native' });
    const { findings, flags, dropIn } = await install({ dataDir: '/srv/two', wireguard: false });
    expect([flags['data-dir'], flags['flannel-backend'], dropIn['data-dir']]).toEqual(['/srv/two', 'vxlan', undefined]);
    expect(findings).toMatchObject([
      { level: 'warn', message: expect.stringMatching(/\/srv\/one in .*config\.yaml.*\/srv\/two/) },
      { level: 'warn', id: 'k3s.option.flannel-backend' },
    ]);
  });

  test('a flag that a later file overrides stops the run', async () => {
    write({ [LATER]: 'node-name: theirs\ntls-san: [a.example.com]' });
    expect((await install({ nodeName: 'ours', publicAddress: 'b.example.com' })).findings).toMatchObject([
      { id: 'k3s.option.node-name', level: 'fail' },
      { id: 'k3s.option.tls-san', level: 'warn' },
    ]);
  });

  test.each([
    ['config.yaml', 'gpu=a:NoSchedule', 'gpu=a:NoSchedule', 0],
    ['config.yaml', 'gpu=b:NoSchedule', 'gpu=a:NoSchedule', 1],
    [LATER, 'gpu=b:NoSchedule', 'gpu=b:NoSchedule', 1],
  ])('a taint that %s has as %s is given once', async (file, theirs, result, warnings) => {
    write({ [file]: `node-taint+: [other:NoExecute, ${theirs}]` });
    const { flags, findings } = await install({ nodeTaint: ['gpu=a:NoSchedule'] });
    expect(nodeTaints(flags)).toEqual(['other:NoExecute', result]);
    expect(findings).toHaveLength(warnings);
  });

  test('with-node-id: the Node is known by the name that k3s will give it', async () => {
    write({ 'config.yaml': 'with-node-id: true' });
    const { settings, flags } = await install({ nodeName: 'edge' });
    expect(settings.nodeName).toBe(`${flags['node-name']}-${readFileSync(join(root, 'id'), 'utf8').trim()}`);
    expect(flags['node-name']).toBe('edge');
    expect((await install({ nodeName: 'edge' })).settings.nodeName).toBe(settings.nodeName);
  });

  test("on a host of the first release, volumes and the tunnel do not move, and the user's other options apply again", async () => {
    const { dropIn } = await install();
    write({ 'config.yaml': stringify({ ...OWN, 'cluster-cidr': '10.60.0.0/16' }) });
    const kept = ['k3s.option.cluster-cidr', 'k3s.option.default-local-storage-path', 'k3s.option.flannel-iface'];
    expect(await configStatus(await siteWith(), receipt.settings, signal)).toHaveLength(4);
    const { flags, findings } = await install();
    expect(flags).toMatchObject({
      ...OWN,
      'default-local-storage-path': dropIn['default-local-storage-path'],
      'cluster-cidr': ['10.42.0.0/16'],
      'flannel-iface': 'eth0',
    });
    expect(findings.filter(({ message }) => /becomes/.test(message))).toHaveLength(1);
    expect((await install()).findings.map(({ id }) => id).sort()).toEqual(kept);
    expect((await install({ nodeIp: '100.64.0.7' })).flags['flannel-iface']).toBe('vpn0');
  });

  test("the first release's lists, with repeats and in another order, are left alone", async () => {
    write({ 'config.yaml': 'node-label: [a=1]', 'distro.yaml': 'kube-proxy-arg: [v=2]' });
    const { dropIn } = await install({ nodeLabel: ['a=1', 'b=2'], distroConfig: join(root, 'distro.yaml') });
    const lists = { 'node-label+': ['a=1', 'b=2'], 'kube-proxy-arg+': ['conntrack-max-per-core=0', 'v=2'] };
    const old = stringify({ ...dropIn, ...lists }, { version: '1.1' });
    write({ [DROP_IN]: old });
    const config = { 'kube-proxy-arg': ['conntrack-max-per-core=0'] };
    expect(configFiles(await siteWith(), { role: 'server', config })[DROP_IN]).toBe(old);
  });

  test('a running cluster does not gain an option on which its servers must agree', async () => {
    const { dropIn } = await install({ podCidr: '10.42.0.0/16,fd00:42::/56', nodeIp: '10.0.1.20,fd00::20' });
    expect((await install()).flags['flannel-ipv6-masq']).toBe(true);
    write({ [DROP_IN]: stringify({ ...dropIn, 'flannel-ipv6-masq': undefined }, { version: '1.1' }) });
    expect((await install()).flags['flannel-ipv6-masq']).toBeUndefined();
  });

  test.each([
    [LATER, 'data-dir:', { dataDir: '/srv/k3s' }, 'k3s.option.data-dir', 'fail'],
    [LATER, 'disable: []', { ingress: false }, 'k3s.option.disable', 'warn'],
    ['config.yaml', 'cluster-init: true', { clusterInit: false }, 'k3s.option.cluster-init', 'warn'],
  ])('%s with %j undoes a flag, and the plan says so', async (file, text, flags, id, level) => {
    write({ [file]: text });
    expect((await install(flags)).findings).toMatchObject([{ id, level }]);
  });

  test('another text with the same effect is left alone', async () => {
    const { dropIn } = await install();
    const reordered = stringify(Object.fromEntries(Object.entries(dropIn).reverse()), { version: '1.1' });
    write({ [DROP_IN]: reordered, 'config.yaml': 'write-kubeconfig-mode: "0600"' });
    expect(configFiles(await siteWith(), { role: 'server' })[DROP_IN]).toBe(reordered);
  });

  test.each(['cluster-cidr: 10.70.0.0/16', ''])('the range is kept when its line becomes %j', async (text) => {
    write({ 'config.yaml': 'cluster-cidr: 10.60.0.0/16' });
    await install();
    write({ 'config.yaml': text });
    editedSinceStart();
    expect((await install()).flags['cluster-cidr']).toEqual(['10.60.0.0/16']);
  });

  test("a join says that it overrules the user's server and token, and shows no token", async () => {
    write({ 'config.yaml': 'server: https://old:6443\ntoken: hush' });
    const site = await siteWith({ server: 'https://new:6443' });
    const findings = await joinSteps(site, 'worker', { token: 'other', options: {} }).check({}, signal);
    expect(troubling(findings).map(({ id }) => id)).toEqual(['k3s.option.server', 'k3s.option.token']);
    expect(JSON.stringify(findings)).not.toContain('hush');
  });
});

test("no value in the user's files changes without a line in the plan", async () => {
  const some = (...items) => fc.subarray(items, { minLength: 1 });
  const list = (...items) => some(...items).chain((drawn) => fc.constantFrom(drawn, drawn.join()));
  const drawn = (shape) => fc.record(shape, { requiredKeys: [], noNullPrototype: true });
  const options = drawn({
    'data-dir': fc.constantFrom('/srv/a', '/srv/b', null),
    'node-name': fc.constantFrom('one', 'two', ''),
    'node-ip': fc.constantFrom('10.0.1.20', '10.0.2.20'),
    'flannel-iface': fc.constantFrom('eth1', 'vpn0'),
    'flannel-backend': fc.constantFrom('none', 'host-gw', 'wireguard-native'),
    'cluster-cidr': fc.constantFrom('10.60.0.0/16', ['10.61.0.0/16']),
    'service-cidr': fc.constantFrom('10.70.0.0/16', '10.71.0.0/24'),
    'cluster-dns': fc.constant('10.70.0.53'),
    'cluster-init': fc.boolean(),
    'write-kubeconfig-mode': fc.constantFrom('0644', 640),
    'default-local-storage-path': fc.constantFrom('/srv/v', '/mnt/v'),
    'private-registry': fc.constant(join(root, 'mine.yaml')),
    'tls-san': list('a.example.com', 'b.example.com'),
    disable: list('traefik', 'servicelb', 'metrics-server'),
    'node-label': list('tier=web', 'zone=a'),
    'node-taint': list('gpu=a:NoSchedule', 'edge:NoExecute'),
    'kubelet-arg': some('max-pods=200', 'eviction-hard=a<1%,b<2%'),
  });
  const overrides = drawn({
    dataDir: fc.constant('/srv/b'),
    nodeName: fc.constant('two'),
    nodeIp: fc.constant('10.0.2.20'),
    podCidr: fc.constant('10.62.0.0/16'),
    serviceCidr: fc.constant('10.70.0.0/16'),
    publicAddress: fc.constant('b.example.com'),
    registryMirror: fc.constant('https://mirror.example.com'),
    wireguard: fc.boolean(),
    clusterInit: fc.boolean(),
    ingress: fc.boolean(),
    nodeLabel: some('tier=db', 'zone=a'),
    nodeTaint: some('gpu=b:NoSchedule', 'edge:NoExecute'),
    distroConfig: fc.constant(join(root, 'distro.yaml')),
  });
  const place = fc.constantFrom('config.yaml.d/10-own.yaml', LATER);

  /** Of labels and arguments with one key, the last counts. */
  const counting = (name, value) => {
    const items = /-arg$/.test(name) ? (value ?? []) : commaList([value ?? []].flat().map(String));
    return /label|-arg$/.test(name) ? [...new Map(items.map((item) => [item.split('=')[0], item])).values()] : items;
  };
  const holds = async (main, extra, file, flags, isPlain, isInstalled) => {
    freshHost({ 'distro.yaml': 'write-kubeconfig-mode: "0640"\nkubelet-arg: [max-pods=50]' });
    const own = { 'config.yaml': stringify(main, { version: '1.1' }), [file]: stringify(extra, { version: '1.1' }) };
    write(own);
    const { operands: _operands, given: _given, ...before } = running();
    const { dataDir: _dir, nodeName: _name, podCidr: _pods, serviceCidr: _services, ...changeable } = flags;
    if (isInstalled) {
      write({ 'config.yaml': undefined, [file]: undefined });
      await install();
      write(own);
    }
    const { flags: after, findings } = await install(isPlain ? {} : isInstalled ? changeable : flags);
    nodeTaints(after);
    const isList = (name) => /^(tls-san|disable|node-label|node-taint|kubelet-arg)$/.test(name);
    const changed = Object.keys(before).filter((name) => {
      const [was, is] = [counting(name, before[name]).filter(Boolean), counting(name, after[name])];
      return isList(name) ? was.some((item) => !is.includes(item)) : was.length > 0 && was.join() !== is.join();
    });
    const said = findings.filter(({ message }) => /overrides/.test(message) && /(config|own)\.yaml, and/.test(message));
    expect([...new Set(said.map(({ id }) => id))].sort()).toEqual(changed.map((name) => `k3s.option.${name}`).sort());
    if (isPlain && !isInstalled) expect(changed).toEqual([]);
  };
  await fc.assert(fc.asyncProperty(options, options, place, overrides, fc.boolean(), fc.boolean(), holds), {
    seed: 1,
    numRuns: 100,
  });
}, 120_000);

describe('what the user has turned off', () => {
  test('a bundled add-on stays off, and is installed from its chart only when asked for', async () => {
    write({ 'config.yaml': 'disable: traefik,servicelb' });
    const { settings } = await siteWith();
    const capabilities = { ...k3s.capabilities, ...k3s.configuredCapabilities(settings), ours: true };
    expect(capabilities).toMatchObject({ ingress: false, loadBalancer: false, metricsServer: true });
    expect([settings, { ...settings, ingress: true }].map((each) => isAskedFor(TRAEFIK, each, capabilities))).toEqual([
      false,
      true,
    ]);
  });

  test("Slipway's own --no-ingress does not count as that", async () => {
    expect(k3s.configuredCapabilities((await install({ ingress: false })).settings).ingress).toBe(true);
  });

  test.each([
    ['flannel-backend: none', 'k3s.parts', 'warn'],
    ['disable: [coredns]', 'k3s.parts', 'warn'],
    ['disable: [local-storage]', 'cluster.storage', 'warn'],
    ['disable-cloud-controller: true\nkubelet-arg: [cloud-provider=external]', 'k3s.parts', 'warn'],
    ['disable-agent: true', 'k3s.option.disable-agent', 'fail'],
    ['rootless: true', 'k3s.option.rootless', 'fail'],
    ['container-runtime-endpoint: unix:///run/none.sock', 'k3s.option.container-runtime-endpoint', 'fail'],
    ['write-kubeconfig-mode: 0644', 'k3s.option.write-kubeconfig-mode', 'warn'],
    ['cluster-cidr-ipv6: fd00:42::/56', 'k3s.config', 'warn'],
    ['Node_Name: one', 'k3s.config', 'warn'],
    ['kublet-arg: max-pods=250', 'k3s.config', 'warn'],
    ['flannel-iface: wg9', 'k3s.option.flannel-iface', 'fail'],
  ])('%j is named in the plan', async (text, id, level) => {
    write({ 'config.yaml': text });
    expect((await install({}, { monitoring: true })).findings).toMatchObject([{ id, level }]);
  });
});

test("the host's checks use the user's options", async () => {
  const dataDir = join(root, 'data');
  const verdicts = async (text: string) => {
    write({ 'config.yaml': text, 'data/server/psa.yaml': '' });
    const site = await siteWith({ dataDir, offline: true });
    const onOverlay = await factsOf(server, dataOn('overlay'));
    const subject = { ...site, facts: onOverlay, type: 'k3s', role: 'server', present: false, monitoring: false };
    const { findings } = await checkHost(subject, signal);
    return findings.filter(
      ({ id, message }) => id === 'disk.filesystem' || (id === 'host.leftovers' && message.includes(dataDir)),
    );
  };
  expect(await verdicts('')).toMatchObject([{ level: 'warn' }, { id: 'host.leftovers' }]);
  const own = `snapshotter: zfs\nkube-apiserver-arg: [admission-control-config-file=${dataDir}/server/psa.yaml]`;
  expect(await verdicts(own)).toMatchObject([{ level: 'pass' }]);
});

test('a k3s without a checksum for its script is refused', async () => {
  expect((await install({ kubernetesVersion: 'v1.27.16+k3s1' })).findings).toMatchObject([
    { id: 'k3s.version', level: 'fail' },
  ]);
});

describe('an external datastore', () => {
  test.each([
    ['postgres://k3s:p@ss/w,rd@db.example.com/k3s?sslmode=disable', 'postgres datastore at db.example.com:5432'],
    ['mysql://k3s:hush@tcp(10.0.0.5:3307)/k3s', 'mysql datastore at 10.0.0.5:3307'],
    ['https://e1:2379,https://[fd00::2]:2379', 'etcd datastore at e1:2379, [fd00::2]:2379'],
    ['mysql://root@unix(/run/mysqld.sock)/k3s', 'mysql datastore'],
    ['postgres://', 'postgres datastore'],
  ])('%s is named without its credentials', (endpoint, description) => {
    write({ 'config.yaml': stringify({ 'datastore-endpoint': endpoint }) });
    expect(externalDatastore(root).description).toBe(`the external ${description}`);
  });

  test('an unreachable one stops the install, and so do --cluster-init and join-server', async () => {
    const database = createServer((socket) => socket.destroy()).listen(0, '127.0.0.1');
    await once(database, 'listening');
    const files = { 'config.yaml': `datastore-endpoint: postgres://127.0.0.1:${database.address().port}/k3s` };
    const levelWith = async (overrides) => {
      freshHost(files);
      return (await install(overrides, { online: true })).findings.find(({ id }) => id === 'k3s.datastore').level;
    };
    expect([await levelWith({}), await levelWith({ clusterInit: true })]).toEqual(['warn', 'fail']);
    freshHost(files);
    const join = joinSteps(await siteWith({ server: 'https://one:6443' }), 'server', { token: 'x', options: {} });
    expect(troubling(await join.check({}, signal))).toMatchObject([{ id: 'k3s.datastore', level: 'fail' }]);
    await new Promise((closed) => database.close(closed));
    expect(await levelWith({})).toBe('fail');
  });

  test('a leftover SQLite file is not mistaken for the cluster, and its token is not lost without a warning', async () => {
    const dataDir = join(root, 'data');
    await install({ dataDir });
    write({
      'config.yaml': 'datastore-endpoint: postgres://db/k3s',
      'data/server/db/state.db': '',
      'data/server/token': '',
    });
    editedSinceStart();
    expect((await install()).findings).toContainEqual(expect.objectContaining({ id: 'k3s.datastore', level: 'fail' }));
    expect(await datastoreKind(dataDir)).toBeUndefined();
    expect(datastoreAtRemoval({ dataDir })).toMatchObject({
      removes: [expect.stringContaining('token')],
      keeps: [expect.stringContaining('db:5432')],
    });
    expect(() => datastoreAtRemoval({ dataDir, keepData: true })).toThrow('server/token');
  });
});

test("k3s's own variables are named, without their values, and reach no child", async () => {
  const ignored = { INSTALL_K3S_EXEC: '--token hush', K3S_DATASTORE_ENDPOINT: 'postgres://a:hush@db' };
  for (const [name, value] of Object.entries({ ...ignored, K3S_NODE_NAME: 'one' })) vi.stubEnv(name, value);
  const { findings } = await install({ joinToken: 'hush' });
  expect(findings).toMatchObject([
    { id: 'k3s.variables', message: expect.stringMatching(/: INSTALL_K3S_EXEC, K3S_DATASTORE_ENDPOINT, K3S_TOKEN\.$/) },
  ]);
  expect(JSON.stringify([findings, childEnvironment()])).not.toContain('hush');
});

test('status reports a registries.yaml that is missing from its merged copy, and a file that k3s has not read', async () => {
  const site = await install({ registryMirror: 'https://mirror.example.com' });
  const status = async () => (await configStatus(site, receipt.settings, signal)).map(({ message }) => message);
  expect(await status()).toEqual([]);
  write({ 'registries.yaml': 'mirrors: {"reg:5000": {endpoint: ["http://reg:5000"]}}' });
  expect(await status()).toEqual([expect.stringContaining('merged copy')]);
  await install();
  expect(await status()).toEqual([]);
  write({ 'config.yaml': 'debug: true' });
  editedSinceStart();
  expect(await status()).toEqual([expect.stringContaining(`${CONFIG} changed after k3s started`)]);
});

describe('the merged registries.yaml', () => {
  const MIRROR = { registryMirror: 'https://mirror.example.com' };
  const merged = () => parse(readFileSync(join(root, 'slipway-registries.yaml'), 'utf8'), { version: '1.1' });

  test.each(['012345', '1.10', '1e3', '0x1F', '12345678901234567890123', 'no', 'True'])(
    'keeps the password %s as k3s reads it',
    async (password) => {
      const config = `auth: {password: ${password}}, tls: {insecure_skip_verify: yes}`;
      write({ 'registries.yaml': `configs: {reg: {${config}}}` });
      await install(MIRROR);
      expect(merged().configs.reg).toEqual({ auth: { password }, tls: { insecure_skip_verify: true } });
    },
  );

  test('keeps the mirror under an empty entry, and the plan names an entry that displaces it', async () => {
    write({ 'registries.yaml': 'mirrors:\n  "*":\n  docker.io:\n' });
    expect((await install(MIRROR)).findings).toEqual([]);
    expect(merged().mirrors).toEqual({
      '*': { endpoint: [expect.stringContaining('mirror.example')] },
      'docker.io': null,
    });
    write({ 'registries.yaml': 'mirrors: {"*": {endpoint: ["https://theirs"]}}' });
    expect((await install(MIRROR)).findings).toMatchObject([{ id: 'k3s.registries', level: 'warn' }]);
  });
});

test('only the labels and taints whose settings changed are set on the Node, or removed from it', () => {
  const node = {
    metadata: { labels: { tier: 'web', old: '1', theirs: '1' } },
    spec: {
      taints: [
        { key: 'gpu', value: 'a', effect: 'NoSchedule' },
        { key: 'edge', effect: 'NoExecute' },
      ],
    },
  };
  const earlier = { nodeLabel: ['tier=web', 'old=1', 'off=1'], nodeTaint: ['gpu=a:NoSchedule', 'edge=:NoExecute'] };
  expect(markChanges(node, { nodeLabel: ['tier=db', 'off=1'], nodeTaint: ['gpu=b:NoSchedule'] }, earlier)).toEqual({
    label: { set: ['tier=db'], drop: ['old'] },
    taint: { set: ['gpu=b:NoSchedule'], drop: ['edge:NoExecute'] },
  });
});

test('a former external address is removed from the Node, and one that Slipway did not set is kept', () => {
  const flannel = 'flannel.alpha.coreos.com/public-ip';
  const annotations = {
    'k3s.io/internal-ip': '10.0.1.20,fd00::20',
    'k3s.io/external-ip': '203.0.113.10,2001:db8::10',
    [`${flannel}-overwrite`]: '203.0.113.10',
    [`${flannel}v6-overwrite`]: '2001:db8::10',
  };
  const node = { apiVersion: 'v1', kind: 'Node', metadata: { name: 'one', annotations } };
  expect(withoutExternalAddress(node, '203.0.113.10,2001:DB8:0::10')).toEqual({
    'k3s.io/external-ip': null,
    [`${flannel}-overwrite`]: null,
    [`${flannel}v6-overwrite`]: null,
    [flannel]: '10.0.1.20',
    [`${flannel}v6`]: 'fd00::20',
  });
  expect(withoutExternalAddress(node, '203.0.113.99')).toEqual({});
  expect(withoutExternalAddress(node, undefined)).toEqual({});
});

test('a cluster that was created without the vxlan module keeps host-gw once the module is available', async () => {
  const { settings } = await siteWith();
  host.role = 'server';
  write({ [DROP_IN]: 'flannel-backend: host-gw' });
  expect(k3sQuirks({ ...facts, k3sRole: 'server' }, settings, 'server').config['flannel-backend']).toBe('host-gw');
});

test('a cluster that the first release created as IPv4, against a dual-stack config.yaml, stays IPv4', async () => {
  const made = { 'node-ip': '10.0.1.20', 'cluster-cidr': '10.42.0.0/16', 'service-cidr': '10.43.0.0/16' };
  host.role = 'server';
  write({
    'config.yaml':
      'cluster-cidr: 10.42.0.0/16,fd00:42::/56\nservice-cidr: 10.43.0.0/16,fd00:43::/112\nnode-ip: 10.0.1.20,fd00::1',
    [DROP_IN]: JSON.stringify(made),
  });
  const { dropIn, findings } = await install();
  expect(dropIn).toMatchObject(made);
  expect(findings).toContainEqual(expect.objectContaining({ id: 'k3s.option.cluster-cidr', level: 'warn' }));
});

test('a start may take longer by the images that k3s imports first', () => {
  write({ 'data/agent/images/big.tar': '' });
  const dataDir = join(root, 'data');
  expect(startTimeoutMs({ dataDir })).toBe(300_000);
  truncateSync(join(dataDir, 'agent/images/big.tar'), 600e6);
  expect(startTimeoutMs({ dataDir })).toBe(900_000);
});
