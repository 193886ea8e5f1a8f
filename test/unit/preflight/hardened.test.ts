import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import {
  chmodSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  realpathSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { readDirectory } from '../../../src/host/facts/directories.ts';
import { parseMounts } from '../../../src/host/facts/disks.ts';
import { thisMachine } from '../../../src/host/facts/machine.ts';
import { checkCache, measureSync } from '../../../src/preflight/checks/directories.ts';
import { findWildcard } from '../../../src/preflight/checks/names.ts';
import { SETTINGS } from '../../../src/settings/table.ts';
import { dataOn, file, modules, release, server } from './hosts.ts';
import { check, type Fixture, machineOf, merge } from './machine.ts';

/** Each as `PATH OPTIONS`, with the file system's own options after that if they differ. */
const table = (...mounts: string[]) =>
  ['/ rw', ...mounts]
    .map((mount) => mount.split(' '))
    .map(([path, options, own = 'rw']) => `1 0 8:1 / ${path} ${options} - ext4 /dev/sda1 ${own}\n`)
    .join('');
const mounted = (...mounts: string[]) => file('/proc/self/mountinfo', table(...mounts));
const running = (unit: string) => file(`/run/systemd/units/invocation:${unit}.service`, '');
const DENY = 'deny_audit perm=execute all : all\nallow perm=open all : all\n';
const ALLOW = 'allow perm=any all : dir=/usr/local/bin/,/var/lib/,/run/k3s/,/var/cache/slipway/\n';
const fapolicyd = (rules?: string) => merge(running('fapolicyd'), file('/etc/fapolicyd/compiled.rules', rules));
const cloudSetup = file('/etc/systemd/system/timers.target.wants/nm-cloud-setup.timer', '');
const rhel = (version: string) => file('/etc/os-release', `ID=rhel\nVERSION_ID="${version}"\n`);
const iptables = (...lines: string[]) => ({
  programs: { 'iptables-save': { stdout: `*filter\n${lines.join('\n')}\nCOMMIT\n` } },
});
const xfs = (ftype: number) =>
  merge(dataOn('xfs'), { programs: { xfs_info: { stdout: `naming ascii-ci=0, ftype=${ftype}` } } });
const KERNEL = '6.8.0-51-generic';
const builtIn = (...names: string[]) =>
  file(`/lib/modules/${KERNEL}/modules.builtin`, names.map((name) => `kernel/net/${name}.ko\n`).join(''));
const FOR_PODS = ['veth', 'bridge', 'nf_conntrack', 'nf_nat', 'xt_conntrack', 'xt_comment'];

async function alarms(fixture: Fixture, given = {}, more = {}) {
  const { findings } = await check(merge(server, fixture), given, more);
  return findings.filter(({ level }) => level === 'warn' || level === 'fail');
}

test.each<[string, Fixture, string, RegExp]>([
  [
    'noexec data',
    mounted('/var/lib/rancher rw,noexec'),
    'fail disk.mounts',
    /k3s\/data is on \/var\/lib\/rancher.*noexec/,
  ],
  ['noexec /var', mounted('/var rw,nosuid,nodev,noexec'), 'fail disk.mounts', /same mount contains.*kubelet/],
  ['noexec binaries', mounted('/usr/local rw,noexec'), 'fail disk.mounts', /k3s is run from there/],
  ['noexec emptyDirs', mounted('/var/lib/kubelet rw,noexec'), 'fail disk.mounts', /supervisor/],
  ['noexec volumes', mounted('/var/lib/slipway rw,noexec'), 'warn disk.mounts', /volume/],
  ['no room for k3s', mounted('/usr ro', '/opt ro'), 'fail disk.mounts', /\/usr\/local\/bin.*read-only/],
  ['noexec where k3s goes instead', mounted('/usr ro', '/opt rw,noexec'), 'fail disk.mounts', /\/opt\/bin.*noexec/],
  ["a cloud image's iptables", iptables('-A INPUT -j REJECT --reject-with x'), 'warn network.firewall', /-j REJECT/],
  ['a policy of iptables', iptables(':INPUT DROP [0:0]'), 'warn network.firewall', /INPUT DROP/],
  ['a disk that failed', mounted('/var/log rw ro,errors=remount-ro'), 'fail disk.mounts', /log\/pods.*read-only/],
  ['XFS without file types', xfs(0), 'fail disk.filesystem', /ftype=0/],
  ['an NTFS drive', dataOn('fuseblk'), 'fail disk.filesystem', /fuseblk/],
  ['no inodes', { inodes: { total: 5e6, free: 900 } }, 'fail disk.inodes', /900 of/],
  ['few inodes', { inodes: { total: 5e6, free: 2e5 } }, 'warn disk.inodes', /200000 of/],
  ['fapolicyd', fapolicyd(DENY), 'fail host.fapolicyd', /denies.*\/var\/lib\/rancher\/k3s/],
  ['an allowance that comes too late', fapolicyd(DENY + ALLOW), 'fail host.fapolicyd', /denies/],
  ['rules that cannot be read', fapolicyd(), 'warn host.fapolicyd', /may deny/],
  ['an endpoint agent', file('/proc/812/comm', 'falcon-sensor-b\n'), 'warn host.security-agent', /CrowdStrike/],
  ['nm-cloud-setup on RHEL 8.3', merge(cloudSetup, rhel('8.3')), 'fail host.nm-cloud-setup', /send pod traffic/],
  ['no localhost', file('/etc/hosts', '# 127.0.0.1 localhost\n'), 'warn network.localhost', /has no entry/],
  ['localhost elsewhere', file('/etc/hosts', '10.0.1.20 web-1 localhost\n'), 'fail network.localhost', /10.0.1.20/],
  ['a long name', { hostname: 'a'.repeat(64) }, 'fail node.name', /64 characters/],
  ["a board's kernel", builtIn(...FOR_PODS), 'fail kernel.netfilter', /does not have xt_multiport/],
  ['no pids cgroup', file('/sys/fs/cgroup/cgroup.controllers', 'cpuset cpu memory'), 'fail cgroup.controllers', /pids/],
  [
    'a forbidden module',
    file('/etc/modprobe.d/cis.conf', 'install overlay /bin/false\n'),
    'fail module.overlay',
    /cis.conf/,
  ],
  [
    'forwarding off',
    file('/etc/sysctl.d/60-cis.conf', 'net.ipv4.ip_forward = 0\n'),
    'warn kernel.forwarding',
    /60-cis/,
  ],
])('%s is found', async (_, fixture, verdict, message) => {
  const found = await alarms(fixture);
  expect(found.map(({ level, id }) => `${level} ${id}`)).toEqual([verdict]);
  expect(found[0].message).toMatch(message);
  expect(found[0].fix).toBeTruthy();
});

test.each<[string, Fixture]>([
  ['the usual hardening', mounted('/var rw,nosuid,nodev', '/run rw,noexec', '/tmp rw,noexec', '/var/log rw,noexec')],
  ['a mount of their own for programs', mounted('/var/lib/rancher rw,noexec', '/var/lib/rancher/k3s/data rw')],
  ['a read-only root with room to write', mounted('/ ro', '/var rw', '/etc rw', '/run rw', '/tmp rw', '/usr/local rw')],
  ["Flatcar's read-only /usr", mounted('/usr ro')],
  ["a cloud's RHEL 9", merge(cloudSetup, rhel('9.4'))],
  ['a blocklist in /etc/hosts', file('/etc/hosts', '127.0.0.1 localhost\nfe80::1%lo0 localhost\n')],
  ['loopback written in full', file('/etc/hosts', '0:0:0:0:0:0:0:1 localhost\n')],
  ['iptables that bans one address', iptables(':INPUT ACCEPT [0:0]', '-A INPUT -s 192.0.2.9/32 -j DROP')],
  ['iptables opened for k3s', iptables(':INPUT DROP [0:0]', '-A INPUT -p udp -m udp --dport 8472 -j ACCEPT')],
  ["fapolicyd with rules for root's k3s", fapolicyd(ALLOW.replace('all :', 'uid=0 :') + DENY)],
  ['XFS of today', xfs(1)],
  ['fapolicyd with rules for k3s', fapolicyd(ALLOW + DENY)],
  ['a permissive fapolicyd', merge(fapolicyd(DENY), file('/etc/fapolicyd/fapolicyd.conf', 'permissive = 1\n'))],
  ['a whole kernel', builtIn(...FOR_PODS, 'xt_multiport')],
  ['a blacklist, which modprobe passes', file('/etc/modprobe.d/a.conf', 'blacklist overlay\n')],
  [
    'forwarding that a later file turns on',
    merge(
      file('/etc/sysctl.d/60-a.conf', 'net.ipv4.ip_forward=0'),
      file('/etc/sysctl.d/99-b.conf', 'net.ipv4.ip_forward=1'),
    ),
  ],
  ['Rocky Linux', release('rocky', 'rhel')],
])('%s causes no warning', async (_, fixture) => {
  expect(await alarms(fixture)).toEqual([]);
});

test("the user's snapshotter decides what the images' disk must allow", async () => {
  expect(await alarms(xfs(0), {}, { usersOptions: { snapshotter: ['native'] } })).toEqual([]);
  const nosuid = mounted('/var rw,nosuid');
  expect(await alarms(nosuid, {}, { usersOptions: { snapshotter: ['native'] } })).toMatchObject([
    { id: 'disk.mounts', level: 'warn' },
  ]);
});

test('what only an install writes to does not stop a rerun', async () => {
  const fixture = merge(mounted('/usr ro'), file('/usr/local/bin/k3s', ''));
  expect(await alarms(fixture, {}, { present: true })).toMatchObject([{ level: 'warn' }]);
});

test.each<[string, Fixture]>([
  ['nm-cloud-setup', merge(cloudSetup, rhel('8.3'))],
  ['localhost elsewhere', file('/etc/hosts', '10.0.1.20 localhost\n')],
  ['a file system that images cannot use', dataOn('fuseblk')],
  ["a read-only place for the node's password", mounted('/etc/rancher/node ro')],
])('%s only warns where the cluster is there already', async (_, fixture) => {
  expect(await alarms(fixture)).toMatchObject([{ level: 'fail' }]);
  expect(await alarms(fixture, {}, { present: true })).toMatchObject([{ level: 'warn' }]);
});

test('nm-cloud-setup warns with a k3s whose service may refuse to start beside it', async () => {
  const found = await alarms(merge(cloudSetup, rhel('9.4')), { kubernetesVersion: 'v1.31.4+k3s1' });
  expect(found).toMatchObject([{ id: 'host.nm-cloud-setup', level: 'warn', message: expect.stringMatching(/start/) }]);
});

test('a kernel without xt_multiport only warns on kind, whose own pods do not need it', async () => {
  const { finding } = await check(merge(server, builtIn(...FOR_PODS)), {}, { type: 'kind' });
  expect(finding['kernel.netfilter'].level).toBe('warn');
});

test('a resolv-conf of your own ends the warning of a wildcard', async () => {
  const probes = { wildcardDomain: 'wild.test' };
  expect(await alarms({}, {}, { probes })).toMatchObject([{ id: 'network.search' }]);
  expect(await alarms({}, {}, { probes, usersOptions: { 'resolv-conf': ['/etc/pods.conf'] } })).toEqual([]);
});

test.each([
  ['node-role.kubernetes.io/runner=true', true],
  ['kubernetes.io/role=worker', true],
  ['team.k8s.io/name', true],
  ['topology.kubernetes.io/zone=a', false],
  ['beta.kubernetes.io/instance-type=pi', false],
  ['node.kubernetes.io/pool=a', false],
  ['gpu.kubelet.kubernetes.io/kind=a', false],
  ['cluster.x-k8s.io/name=a', false],
  ['kubernetes.io=a', false],
])('the label %s stops the kubelet: %s', async (label, isRefused) => {
  const expected = isRefused ? [{ id: 'node.labels', level: 'fail' }] : [];
  expect(await alarms({}, {}, { usersOptions: { 'node-label': [label] } })).toMatchObject(expected);
  expect(await alarms({}, { nodeLabel: [label] })).toMatchObject(expected);
});

test("an address on lo, as routed hosts have, is the host's own", async () => {
  const table = 'local 10.10.10.10 dev lo table local proto kernel scope host src 10.10.10.10\n';
  const found = await alarms({ programs: { 'ip -4 route': { stdout: table } } }, { nodeIp: '10.10.10.10' });
  expect(found).toMatchObject([{ id: 'node.address', level: 'warn', message: expect.stringContaining('on lo') }]);
});

test("etcd's ports on loopback are checked with its others", async () => {
  const listening = file('/proc/net/tcp', '0: 0100007F:094D 00000000:0000 0A 0 0 0 0 0 77\n');
  expect(await alarms(listening)).toEqual([]);
  expect(await alarms(listening, { clusterInit: true })).toMatchObject([{ id: 'port.2381', level: 'fail' }]);
});

test("kind's name leaves room for the rest of its node's", () => {
  const { parser } = SETTINGS.kindClusterName;
  expect(parser('a'.repeat(49))).toHaveLength(49);
  expect(() => parser('a'.repeat(50))).toThrow(/at most 49/);
});

test('a kernel whose modules an upgrade has removed asks for a reboot', async () => {
  const found = await alarms(merge(modules('6.9.1'), { kernelRelease: '6.9.0' }));
  expect(found[0]).toMatchObject({ id: 'module.overlay', level: 'warn', fix: expect.stringContaining('reboot') });
});

test('a noexec cache fails only a run that needs a tool from it', () => {
  const levels = (needed: string[], more: Fixture = {}) =>
    checkCache(needed, true, machineOf(merge(server, mounted('/var/cache rw,noexec'), more))).map(({ level }) => level);
  expect(levels(['helm'])).toEqual(['fail']);
  expect(levels([])).toEqual(['warn']);
  expect(levels(['helm'], { programs: { helm: {} } })).toEqual([]);
});

function scratch(): string {
  const directory = realpathSync(mkdtempSync(join(tmpdir(), 'slipway-')));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return directory;
}

test('a directory is checked behind its links, before it exists', () => {
  const top = scratch();
  mkdirSync(`${top}/disk`);
  chmodSync(`${top}/disk`, 0o777);
  symlinkSync('disk', `${top}/link`);
  symlinkSync('gone', `${top}/dangling`);
  writeFileSync(`${top}/file`, '');
  const read = (path: string) =>
    readDirectory(thisMachine(), `${top}/${path}`, parseMounts(table(`${top}/disk rw,noexec`)));
  expect(read('link/k3s/data')).toMatchObject({
    mount: `${top}/disk`,
    options: ['noexec'],
    openToOthers: `${top}/disk`,
  });
  expect(read('dangling/k3s').obstacle).toContain('a link to gone');
  expect(read('file/k3s').obstacle).toContain('not a directory');
  expect(read('new/k3s')).toMatchObject({ options: [], obstacle: undefined, unwritable: undefined });
});

test.runIf(process.platform === 'linux')('the disk is timed without a trace, and a slow one warns', async () => {
  const top = scratch();
  expect(await measureSync(`${top}/server/db`)).toBeGreaterThan(0);
  expect(readdirSync(top)).toEqual([]);
  expect(await alarms({}, {}, { probes: { syncMs: 35 } })).toMatchObject([{ id: 'disk.latency', level: 'warn' }]);
});

test('a search domain with a wildcard is distinguished from one without', async () => {
  const dns = createSocket('udp4').on('message', (query, { port, address }) => {
    const isWild = query.includes('wild');
    const question = query.subarray(12, query.indexOf(0, 12) + 5);
    const header = [query[0], query[1], 0x81, isWild ? 0x80 : 0x83, 0, 1, 0, Number(isWild), 0, 0, 0, 0];
    const answer = isWild ? [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4, 192, 0, 2, 1] : [];
    dns.send(Buffer.from([...header, ...question, ...answer]), port, address);
  });
  await once(dns.bind(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void dns.close());
  const servers = [`127.0.0.1:${dns.address().port}`];
  expect(await findWildcard(['plain.test', 'wild.test'], servers)).toBe('wild.test');
  expect(await findWildcard(['plain.test'], servers)).toBeUndefined();
  const { facts } = await check(
    merge(server, file('/etc/resolv.conf', 'nameserver 10.0.1.2\nsearch a.test wild.test\n')),
  );
  expect(facts.names.search).toEqual(['a.test', 'wild.test']);
});
