import fc from 'fast-check';
import { expect, test } from 'vitest';
import { completeSettings } from '../../../src/distros/complete.ts';
import { k3sQuirks } from '../../../src/distros/k3s/config.ts';
import { addressEntry } from '../../../src/host/facts/addresses.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { file, HOSTS, server } from './hosts.ts';
import { check, factsOf, merge, routes } from './machine.ts';

const via = (...more: string[]) => routes('0.0.0.0/0 eth0', ...more);
const tailscale = { programs: { 'ip -4 route': { stdout: '10.42.7.0/24 dev tailscale0 table 52 \n' } } };

test.each([
  ['a route', via('10.42.0.0/23 eth0'), '10.44.0.0/16', '10.43.0.0/16'],
  ['a name server', file('/run/systemd/resolve/resolv.conf', 'nameserver 10.43.0.2\n'), '10.42.0.0/16', '10.44.0.0/16'],
  ['an address', { addresses: ['eth0 10.42.3.4/15'] }, '10.44.0.0/16', '10.45.0.0/16'],
  ["a VPN's own table", tailscale, '10.44.0.0/16', '10.43.0.0/16'],
  ['all of 10/8', via('10.0.0.0/8 eth0'), '172.30.0.0/16', '172.29.0.0/16'],
  ["a VPN's half default route", via('0.0.0.0/1 tun0'), '10.42.0.0/16', '10.43.0.0/16'],
])('the ranges beside %s', async (_, network, podCidr, serviceCidr) => {
  const { settings, failed } = await check(merge(server, network));
  expect(settings).toMatchObject({ podCidr, serviceCidr });
  expect(failed).toEqual([]);
});

test('chosen ranges never overlap a route or each other', async () => {
  const base = await factsOf(server);
  const route = fc.tuple(fc.constantFrom(40, 42, 43, 44, 45, 96, 100, 244), fc.integer({ min: 8, max: 24 }));
  const bounds = (range: string) => {
    const [address, prefix] = range.split('/');
    const width = 2 ** (32 - Number(prefix));
    const first = Math.floor(address.split('.').reduce((sum, byte) => sum * 256 + Number(byte), 0) / width) * width;
    return [first, first + width];
  };
  const apart = (a: string, b: string) => bounds(a)[1] <= bounds(b)[0] || bounds(b)[1] <= bounds(a)[0];
  fc.assert(
    fc.property(fc.array(route, { maxLength: 5 }), fc.constantFrom('k3s', 'kind', 'minikube'), (table, type) => {
      const used = table.map(([second, prefix]) => `10.${second}.0.0/${prefix}`);
      const network = { ...base.network, routes: used.map((to) => ({ to, interface: 'eth0' })) };
      const { podCidr, serviceCidr } = completeSettings(type, resolveSettings(), { ...base, network });
      expect(apart(podCidr, serviceCidr)).toBe(true);
      expect(used.filter((range) => !apart(range, podCidr) || !apart(range, serviceCidr))).toEqual([]);
    }),
    { seed: 17, numRuns: 200 },
  );
});

test("a rerun ignores the cluster's own interfaces and routes", async () => {
  const running = merge(server, via('10.42.0.0/24 cni0', '10.42.1.0/24 flannel.1', '10.42.2.0/24 eth0'), {
    addresses: ['cni0 10.42.0.1/24', 'eth0 10.0.1.20/24'],
  });
  const given = { podCidr: '10.42.0.0/16' };
  const { finding, settings } = await check(running, given, { present: true });
  expect(finding['network.pod-range'].level).toBe('pass');
  expect(settings.nodeIp).toBe('10.0.1.20');
  expect((await check(running, given)).failed).toEqual(['network.pod-range']);
});

test("a worker cannot move away from its server's range", async () => {
  const { finding } = await check(
    merge(server, via('10.42.0.0/23 eth0')),
    { server: 'https://10.0.1.2:6443' },
    { role: 'worker' },
  );
  expect(finding['network.pod-range']).toMatchObject({ level: 'fail', fix: expect.stringContaining("the server's") });
});

test.each([
  ['Vagrant', ['eth0 10.0.2.15/24', 'eth1 192.168.56.2/24'], '192.168.56.2', 'eth1'],
  ['DigitalOcean', ['eth0 203.0.113.5/20', 'eth0 10.10.0.5/16', 'eth1 10.116.0.2/20'], '10.116.0.2', 'eth1'],
  [
    'a VPS with Docker and a VPN',
    ['docker0 172.17.0.1/16', 'wg0 10.9.0.1/24', 'eth0 203.0.113.5/24'],
    '203.0.113.5',
    'eth0',
  ],
  ['two private networks', ['eth1 192.168.7.2/24', 'eth0 10.0.1.20/24'], '10.0.1.20', 'eth0'],
  ['IPv6 alone', ['eth0 fe80::1/64', 'eth0 2001:db8::5/64'], '2001:db8::5', 'eth0'],
])("the node's address on %s", async (_, addresses, nodeIp, name) => {
  const { settings, facts } = await check(merge(server, { addresses }));
  expect([settings.nodeIp, addressEntry(settings.nodeIp, facts)?.interface]).toEqual([nodeIp, name]);
});

test('a worker takes the interface that reaches its server', async () => {
  const host = merge(server, via('192.168.7.0/24 eth1'), { addresses: ['eth0 10.0.1.20/24', 'eth1 192.168.7.2/24'] });
  expect((await check(host, { server: 'https://192.168.7.1:6443' })).settings.nodeIp).toBe('192.168.7.2');
});

test('a cloud server behind NAT is told to name its public address', async () => {
  const id = 'node.public-address';
  expect((await check(HOSTS.awsVm)).finding[id]).toMatchObject({
    level: 'warn',
    fix: expect.stringContaining('--public-address'),
  });
  expect((await check(HOSTS.awsVm, { publicAddress: '203.0.113.10' })).finding[id].level).toBe('pass');
  expect((await check(HOSTS.awsVm, { nodeIp: '203.0.113.10' })).failed).toEqual(['node.address']);
});

test('a recorded address that the host has lost is shown beside the present one', async () => {
  const { finding } = await check(server, { nodeIp: '10.0.1.7' }, { present: true });
  expect(finding['node.address']).toMatchObject({
    level: 'fail',
    message: expect.stringMatching(/10\.0\.1\.7.*10\.0\.1\.20/),
  });
});

const ufw = (...tuples: string[]) => ({
  programs: { ufw: {} },
  files: {
    '/etc/ufw/ufw.conf': 'ENABLED=yes\n',
    '/etc/ufw/user.rules': tuples.map((tuple) => `### tuple ### ${tuple} in\n`).join(''),
  },
});
const RANGES = 'Allow in ufw: all traffic from 10.42.0.0/16';

test.each([
  [{}, `${RANGES} and all traffic from 10.43.0.0/16.`],
  [{ publicAddress: 'k.example.com' }, `${RANGES}, all traffic from 10.43.0.0/16 and 6443/tcp from anywhere.`],
  [
    { wireguard: true },
    `${RANGES}, all traffic from 10.43.0.0/16, 6443/tcp from anywhere and 51820/udp from anywhere.`,
  ],
])('on a public address, with %o, VXLAN and the kubelet stay closed', async (given, fix) => {
  expect((await check(merge(HOSTS.smallVps, ufw()), given)).finding['network.firewall'].fix).toBe(fix);
});

test("etcd's ports are opened only among several servers", async () => {
  const fixWith = async (given: object) => (await check(merge(server, ufw()), given)).finding['network.firewall'].fix;
  expect(await fixWith({})).not.toContain('2380');
  expect(await fixWith({ clusterInit: true })).toContain('2380/tcp from 10.0.1.0/24');
});

test('a /32 address opens the private network that is routed to it', async () => {
  const hetzner = merge(server, ufw(), via('10.1.0.0/16 eth1'), {
    addresses: ['eth0 203.0.113.5/32', 'eth1 10.1.0.2/32'],
  });
  expect((await check(hetzner)).finding['network.firewall'].fix).toContain('8472/udp from 10.1.0.0/16');
});

test("the user's own rules are neither repeated nor overridden", async () => {
  const wide = await check(merge(server, ufw('allow any any 0.0.0.0/0 any 10.0.0.0/8')));
  expect(wide.finding['network.firewall'].level).toBe('pass');
  const denying = await check(merge(server, ufw('deny tcp 6443 0.0.0.0/0 any 0.0.0.0/0')));
  expect([denying.failed, denying.fixes]).toEqual([['network.firewall'], []]);
});

test('ports that would face a public address are a warning, with WireGuard on offer', async () => {
  const { finding } = await check(HOSTS.smallVps);
  expect(finding['network.exposure']).toMatchObject({
    level: 'warn',
    message: expect.stringContaining('203.0.113.10 on eth0'),
    fix: expect.stringContaining('--wireguard'),
  });
  const encrypted = await check(HOSTS.smallVps, { wireguard: true });
  expect(encrypted.finding['network.exposure'].message).toMatch(/^6443\/tcp, 10250\/tcp and 51820\/udp will/);
});

test("pods are given the servers behind a local DNS cache, and a proxy's password is never a fact", async () => {
  const upstream = '/run/NetworkManager/no-stub-resolv.conf';
  const cached = merge(server, file('/etc/resolv.conf', 'nameserver 127.0.0.1\n'));
  expect((await check(cached)).finding['network.dns'].level).toBe('warn');
  const env = { HTTPS_PROXY: 'http://ana:p@ss@proxy:3128' };
  const { facts, settings } = await check(merge(cached, file(upstream, 'nameserver 10.0.1.2\n'), { env }));
  expect(k3sQuirks(facts, settings, 'server').config).toEqual({ 'resolv-conf': upstream });
  expect(facts.network.proxy).toBe('http://proxy:3128');
});

test('a host name becomes one that Kubernetes accepts', async () => {
  expect((await check(merge(server, { hostname: 'Web_01_.Example.COM' }))).settings.nodeName).toBe(
    'web-01.example.com',
  );
});
