import ipaddr from 'ipaddr.js';
import { proxyEnvironment, withoutCredentials } from '../proxy.ts';
import { ANYWHERE } from './families.ts';
import { type Machine, rows } from './machine.ts';
import type { Network, Route } from './types.ts';

/** The first file is the host's resolver configuration. The others list the upstream servers of a local DNS cache. */
export const RESOLVER_FILES = [
  '/etc/resolv.conf',
  '/run/systemd/resolve/resolv.conf',
  '/run/NetworkManager/no-stub-resolv.conf',
  '/run/dnsmasq/resolv.conf',
];

/** The kernel's flags of an IPv6 address, and of a route. */
const [TEMPORARY, DEPRECATED] = [0x01, 0x20];
const [ADDRCONF, ANYCAST, EXPIRES, LOCAL] = [0x4_0000, 0x10_0000, 0x40_0000, 0x8000_0000];

const hasFlag = (hex: string | undefined, flags: number): boolean => (Number.parseInt(hex ?? '', 16) & flags) !== 0;
const ipv6Of = (hex: string): string => ipaddr.fromByteArray([...Buffer.from(hex.padStart(32, '0'), 'hex')]).toString();

export async function readNetwork(machine: Machine): Promise<Network> {
  const [leases, tables] = await Promise.all([
    machine.run(['ip', '-o', '-4', 'address', 'show', 'dynamic']),
    machine.run(['ip', '-4', 'route', 'show', 'table', 'all']),
  ]);
  const leased = rows(leases?.code === 0 ? leases.stdout : '').map(([, , , cidr]) => cidr?.split('/')[0]);
  const temporary = rows(machine.read('/proc/net/if_inet6')).flatMap(([address = '', , , , flags]) =>
    hasFlag(flags, TEMPORARY | DEPRECATED) ? ipv6Of(address) : [],
  );
  const routes = [...kernelRoutes(machine), ...policyRoutes(tables?.stdout)];
  return {
    addresses: machine.addresses().map((each) => ({
      ...each,
      ...(leased.includes(each.address) && { leased: true }),
      ...(temporary.includes(each.address) && { temporary: true }),
    })),
    routes,
    hasIpv6DefaultRoute: routes.some(({ to }) => to === ANYWHERE.IPv6),
    onLoopback: tables?.stdout.match(/(?<=^local )(?!127\.)[\d.]+(?= dev lo )/gm) ?? undefined,
    resolvers: Object.fromEntries(
      RESOLVER_FILES.filter(machine.resolve).map((file) => [
        file,
        rows(machine.read(file)).flatMap(([key, server]) => (key === 'nameserver' && server ? [server] : [])),
      ]),
    ),
    proxy: proxyOf(machine.env),
  };
}

export const kernelRoutes = (machine: Machine): Route[] => [...mainRoutes(machine), ...ipv6Routes(machine)];

function mainRoutes(machine: Machine): Route[] {
  return rows(machine.read('/proc/net/route'))
    .slice(1)
    .sort((a, b) => Number(a[6]) - Number(b[6]))
    .map(([name = '', destination = '', , , , , , mask = '']) => {
      const prefix = Number.parseInt(mask, 16).toString(2).replaceAll('0', '').length;
      return { to: `${Buffer.from(destination, 'hex').reverse().join('.')}/${prefix}`, interface: name };
    });
}

/** Reads the routes of all tables, except local, link-local and multicast routes. */
function ipv6Routes(machine: Machine): Route[] {
  return rows(machine.read('/proc/net/ipv6_route'))
    .sort((a, b) => Number.parseInt(a[5] ?? '', 16) - Number.parseInt(b[5] ?? '', 16))
    .flatMap(([destination = '', prefix = '', , , , , , , flags, name]) => {
      if (!name || name === 'lo' || /^(fe80|ff)/.test(destination) || hasFlag(flags, LOCAL | ANYCAST)) return [];
      const to = `${ipv6Of(destination)}/${Number.parseInt(prefix, 16)}`;
      // With 0, a daemon such as systemd-networkd handles router advertisements. With 2, the kernel accepts them even
      // while forwarding.
      const advertised =
        to === ANYWHERE.IPv6 &&
        hasFlag(flags, ADDRCONF | EXPIRES) &&
        machine.read(`/proc/sys/net/ipv6/conf/${name}/accept_ra`)?.trim() === '1';
      return { to, interface: name, ...(advertised && { advertised }) };
    });
}

/** VPNs such as Tailscale keep their routes in tables that /proc does not show. */
function policyRoutes(listing = ''): Route[] {
  return [...listing.matchAll(/^([\d.]+)(\/\d+)? (?:.* )?dev (\S+) (?:.* )?table (?!local)/gm)].map(
    ([, address, prefix = '/32', name = '']) => ({ to: `${address}${prefix}`, interface: name }),
  );
}

function proxyOf(env: Machine['env']): string | undefined {
  const { HTTPS_PROXY, HTTP_PROXY } = withoutCredentials(proxyEnvironment(env));
  return HTTPS_PROXY ?? HTTP_PROXY;
}
