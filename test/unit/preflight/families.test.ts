import { writeFileSync } from 'node:fs';
import fc from 'fast-check';
import ipaddr from 'ipaddr.js';
import { describe, expect, test, vi } from 'vitest';
import { networkOptions, usualRanges } from '../../../src/distros/k3s/network-options.ts';
import { scriptEnvironment } from '../../../src/distros/k3s/script-environment.ts';
import { parseSetting } from '../../../src/settings/resolve.ts';
import { storedSettings } from '../../../src/settings/stored.ts';
import { scratch } from '../download/servers.ts';
import { fleetOf, planAndCheck, surveyOf } from '../fleet/simulated.ts';
import { file, HOSTS, server } from './hosts.ts';
import { check, factsOf, machineOf, merge, routes } from './machine.ts';

const hex = (address: string) => Buffer.from(ipaddr.parse(address).toByteArray()).toString('hex');

/** /proc/net/ipv6_route, from lines such as `::/0 eth0`, with the kernel's flags after them. */
function routes6(...lines: string[]) {
  const rows = lines.map((line) => {
    const [address, prefix, name, flags = '00000001'] = line.split(/[ /]/);
    const to = `${hex(address)} ${Number(prefix).toString(16).padStart(2, '0')}`;
    return `${to} ${hex('::')} 00 ${hex('::')} 00000400 00000001 00000000 ${flags} ${name}\n`;
  });
  return file('/proc/net/ipv6_route', rows.join(''));
}

const dual = merge(server, routes6('::/0 eth0', 'fd00:77::/64 eth0'), {
  addresses: ['eth0 10.0.1.20/24', 'eth0 fe80::1/64', 'eth0 fd00:77::12/64'],
});
const ipv6Only = merge(dual, routes(), { addresses: ['docker0 172.17.0.1/16', 'eth0 fd00:77::12/64'] });
const BOTH = '10.0.1.20,fd00:77::12';
const PODS = '10.42.0.0/16,fd00:42::/56';
const SERVICES = '10.43.0.0/16,fd00:43::/112';
const reversed = (list: string) => list.split(',').reverse().join();

async function optionsOn(host, given, role = 'server') {
  const { failed, settings, facts } = await check(host, given, { role });
  expect(failed).toEqual([]);
  return networkOptions({ settings, facts }, role);
}

describe('the IP families', () => {
  test('a host with both stays IPv4 unless it is asked', async () => {
    expect(await optionsOn(dual, {})).toEqual({
      'node-ip': '10.0.1.20',
      'flannel-iface': 'eth0',
      'tls-san': ['10.0.1.20'],
      'cluster-cidr': '10.42.0.0/16',
      'service-cidr': '10.43.0.0/16',
      'cluster-dns': '10.43.0.10',
    });
  });

  test.each([{ ipFamily: 'dual' }, { podCidr: PODS }, { serviceCidr: SERVICES }, { nodeIp: BOTH }])(
    'all else follows from %o',
    async (given) => {
      expect(await optionsOn(dual, given)).toMatchObject({
        'node-ip': BOTH,
        'tls-san': BOTH.split(','),
        'cluster-cidr': PODS,
        'service-cidr': SERVICES,
        'cluster-dns': '10.43.0.10,fd00:43::a',
        'flannel-ipv6-masq': true,
      });
    },
  );

  test('with IPv6 first, so is everything, and the API is advertised over it', async () => {
    const podCidr = reversed(PODS);
    const options = await optionsOn(dual, { podCidr });
    expect([options['node-ip'], options['service-cidr']]).toEqual([reversed(BOTH), reversed(SERVICES)]);
    expect((await optionsOn(dual, { podCidr, nodeIp: BOTH }))['advertise-address']).toBe('fd00:77::12');
  });

  test('a host with IPv6 alone gets IPv6 ranges, and a routed range is not masqueraded', async () => {
    const usual = { 'node-ip': 'fd00:77::12', 'cluster-cidr': 'fd00:42::/56', 'cluster-dns': 'fd00:43::a' };
    expect(await optionsOn(ipv6Only, {})).toMatchObject(usual);
    expect((await optionsOn(ipv6Only, { podCidr: '2001:db8:42::/56' }))['flannel-ipv6-masq']).toBeUndefined();
  });

  test('an IPv4 address with no outbound route does not give an IPv4 cluster', async () => {
    const withVpn = merge(ipv6Only, { addresses: ['tailscale0 100.64.0.7/32', 'eth0 fd00:77::12/64'] });
    expect((await optionsOn(withVpn, {}))['node-ip']).toBe('fd00:77::12');
    expect((await check(withVpn, { ipFamily: 'ipv4' })).settings.nodeIp).toBe('100.64.0.7');
  });

  test("a k3s with no ranges has those of its default route's family, whatever Docker's bridge has", () => {
    const podsOn = (host, nodeIp?: string) => usualRanges(nodeIp, machineOf(host)).pods;
    expect([podsOn(ipv6Only), podsOn(dual, reversed(BOTH)), podsOn(dual)]).toEqual([
      'fd00:42::/56',
      'fd00:42::/56',
      '10.42.0.0/16',
    ]);
  });

  test('a cluster that runs without masquerading does not get it at a rerun', async () => {
    const { settings, facts } = await check(dual, { podCidr: PODS });
    expect(
      networkOptions({ settings, facts: { ...facts, k3sRole: 'server' } }, 'server')['flannel-ipv6-masq'],
    ).toBeUndefined();
  });

  test("the user's own mask for a node's pods, and their own network plugin, are taken into account", async () => {
    const failed = async (host, given, usersOptions) => (await check(host, given, { usersOptions })).failed;
    const mask = { 'kube-controller-manager-arg': ['node-cidr-mask-size-ipv6=112'] };
    expect(await failed(ipv6Only, { podCidr: 'fd00:42::/104' }, mask)).toEqual([]);
    expect(await failed(ipv6Only, { podCidr: 'fd00:42::/56' }, mask)).toEqual(['network.families']);
    const given = { nodeIp: BOTH, nodeExternalIp: '203.0.113.10' };
    expect(await failed(apart, given, { 'flannel-backend': ['none'] })).toEqual([]);
  });

  test('the IPv6 ranges that are picked overlap no route and not each other', async () => {
    const route = fc.tuple(fc.constantFrom(42, 43, 44, 45, 46), fc.constantFrom(16, 30, 32, 48, 64, 128));
    const holds = (outer: string, inner: string) => ipaddr.parseCIDR(inner)[0].match(ipaddr.parseCIDR(outer));
    const property = fc.asyncProperty(fc.array(route, { maxLength: 4 }), async (table) => {
      const used = table.map(([second, prefix]) => `fd00:${second}::/${prefix}`);
      const host = merge(ipv6Only, routes6('::/0 eth0', ...used.map((range) => `${range} wg0`)));
      const { settings, failed } = await check(host);
      const picked = [settings.podCidr, settings.serviceCidr];
      expect(failed).toEqual([]);
      for (const range of picked)
        expect([...used, ...picked].filter((other) => holds(other, range) || holds(range, other))).toEqual([range]);
    });
    await fc.assert(property, { seed: 6, numRuns: 60 });
  });

  const apart = merge(dual, { addresses: ['eth0 10.0.1.20/24', 'eth1 fd00:77::12/64'] });
  test.each([
    ['ranges of different families', dual, { podCidr: PODS, serviceCidr: '10.43.0.0/16' }, 'same IP families'],
    ['ranges in different orders', dual, { podCidr: PODS, serviceCidr: reversed(SERVICES) }, 'same order'],
    ['two ranges of one family', dual, { podCidr: '10.42.0.0/16,10.50.0.0/16' }, 'once each'],
    ['a node address of one family', dual, { podCidr: PODS, nodeIp: '10.0.1.20' }, BOTH],
    ['a family against the range', dual, { ipFamily: 'dual', podCidr: '10.42.0.0/16' }, '--ip-family is dual'],
    ['a host with no IPv6', server, { ipFamily: 'dual' }, 'no IPv6 address'],
    ['a host with no IPv4', ipv6Only, { podCidr: '10.42.0.0/16' }, 'no IPv4 address'],
    ['families on different interfaces', apart, { ipFamily: 'dual' }, 'eth0 has no IPv6'],
    ['a pod range with no room for a node', ipv6Only, { podCidr: 'fd00:42::/104' }, '/48 to /64'],
    ['a huge service range', ipv6Only, { serviceCidr: 'fd00:43::/56' }, '/112'],
  ])('%s is refused', async (_, host, given, words) => {
    const { failed, finding } = await check(host, given);
    expect(failed).toContain('network.families');
    expect(JSON.stringify(finding['network.families'])).toContain(words);
  });

  test.each(['kind', 'k3d', 'minikube'])('%s is refused anything but IPv4', async (type) => {
    for (const given of [{ ipFamily: 'dual' }, { podCidr: PODS }])
      expect((await check(HOSTS.laptop, given, { type })).failed).toContain('network.families');
  });

  test('a range that overlaps an IPv6 route is refused', async () => {
    expect((await check(dual, { podCidr: '10.42.0.0/16,fd00:77::/56' })).failed).toEqual(['network.pod-range']);
  });

  test('a temporary address is not used for the node', async () => {
    const host = merge(ipv6Only, file('/proc/net/if_inet6', `${hex('2001:db8::bad')} 02 40 00 01 eth0\n`), {
      addresses: ['eth0 2001:db8::bad/64', 'eth0 2001:db8::5/64'],
    });
    expect((await check(host)).settings.nodeIp).toBe('2001:db8::5');
  });

  test.each([
    ['1', 'dual', ['Set net.ipv6.conf.eth0/7.accept_ra=2, now and in /etc/sysctl.d/90-slipway.conf']],
    ['1', 'ipv4', []],
    ['0', 'dual', []],
    ['2', 'dual', []],
  ])("a router's default route with accept_ra=%s, for %s", async (value, ipFamily, titles) => {
    const host = merge(dual, routes6('::/0 eth0.7 00450003'), file('/proc/sys/net/ipv6/conf/eth0.7/accept_ra', value));
    expect((await check(host, { ipFamily })).fixes.map(({ title }) => title)).toEqual(titles);
  });

  test("the firewall is opened in both, and ufw's IPv6 rules are read", async () => {
    const ufw = (rules6: string) => ({
      programs: { ufw: {} },
      files: { '/etc/ufw/ufw.conf': 'ENABLED=yes\n', '/etc/ufw/user.rules': '', '/etc/ufw/user6.rules': rules6 },
    });
    const fixWith = async (rules6: string) =>
      (await check(merge(dual, ufw(rules6)), { ipFamily: 'dual', wireguard: true })).finding['network.firewall'].fix;
    expect(await fixWith('')).toMatch(
      /51820\/udp from 10.0.1.0\/24.*from fd00:42::\/56.*51821\/udp from fd00:77::\/64/,
    );
    expect(await fixWith('### tuple ### allow any any ::/0 any fd00::/16 in\n')).not.toContain('fd00');
  });

  test('no range or node goes through the proxy', async () => {
    vi.stubEnv('HTTPS_PROXY', 'http://proxy.test:3128');
    const { settings } = await check(dual, { podCidr: PODS, server: 'https://[2001:db8::1]:6443' });
    expect(scriptEnvironment({ settings }).NO_PROXY.split(',')).toEqual(
      expect.arrayContaining(['2001:db8::1', 'fd00:77::12', 'fd00:42::/56', 'fc00::/7']),
    );
  });

  test('lists are typed and stored, and what earlier releases stored is still read', () => {
    expect(parseSetting('podCidr', 'fd00:42::/56, 10.42.0.0/16', 'it')).toBe(reversed(PODS));
    expect(() => parseSetting('nodeIp', '10.0.0.1,10.0.0.2', 'it')).toThrow('at most one');
    for (const stored of [
      { nodeIp: BOTH, podCidr: PODS },
      { nodeIp: 'FD00::1', podCidr: '10.42.0.0/25' },
    ])
      expect(storedSettings.safeParse(stored).success).toBe(true);
  });

  test('a fleet takes the families of its first server, or of its --distro-config', async () => {
    const distroConfig = scratch('dual.yaml');
    writeFileSync(distroConfig, `cluster-cidr: [${PODS}]\n`);
    const planned = async (host, given) => {
      const fleet = { ...fleetOf({ servers: ['10.0.1.20'] }), given };
      const facts = await factsOf(host);
      const reached = surveyOf(fleet, facts, ({ report }) => Object.assign(report, { facts }));
      return { settings: planAndCheck(fleet, reached).plan.primary.settings, facts };
    };
    expect((await planned(ipv6Only, {})).settings.serviceCidr).toBe('fd00:43::/112');
    expect(networkOptions(await planned(dual, { distroConfig }), 'server')).toMatchObject({
      'node-ip': BOTH,
      'service-cidr': SERVICES,
    });
  });
});

describe('a server for workers in other networks', () => {
  const nodeExternalIp = '203.0.113.10';

  test('is given what k3s needs, and a worker only its own address', async () => {
    expect(await optionsOn(HOSTS.awsVm, { nodeExternalIp, wireguard: true })).toMatchObject({
      'node-external-ip': nodeExternalIp,
      'flannel-external-ip': true,
      'flannel-backend': 'wireguard-native',
    });
    const worker = await optionsOn(server, { nodeExternalIp, server: 'https://198.51.100.1:6443' }, 'worker');
    expect(Object.keys(worker)).toEqual(['node-ip', 'node-external-ip', 'flannel-iface']);
  });

  test('loses its external address once the setting is removed', async () => {
    const host = merge(server, { addresses: ['eth0 10.0.1.20/24', `slipway1 ${nodeExternalIp}/32`] });
    expect((await check(host)).fixes.map(({ title }) => title).join()).toContain(
      'Remove the service slipway-external-ip',
    );
    expect((await check(host, { nodeExternalIp, wireguard: true })).fixes).toEqual([]);
  });

  test('is refused without WireGuard, and --public-address is not said to be enough', async () => {
    expect((await check(HOSTS.awsVm, { nodeExternalIp })).failed).toEqual(['node.external-ip']);
    expect((await check(HOSTS.awsVm)).finding['node.public-address'].fix).toContain('--node-external-ip');
  });
});
