import { proxyEnvironment, withoutCredentials } from '../proxy.ts';
import { type Machine, rows } from './machine.ts';
import type { Network, Route } from './types.ts';

/** The first is the host's own. The others name the servers behind a local cache. */
export const RESOLVER_FILES = [
  '/etc/resolv.conf',
  '/run/systemd/resolve/resolv.conf',
  '/run/NetworkManager/no-stub-resolv.conf',
  '/run/dnsmasq/resolv.conf',
];

export async function readNetwork(machine: Machine): Promise<Network> {
  const [leases, tables] = await Promise.all([
    machine.run(['ip', '-o', '-4', 'address', 'show', 'dynamic']),
    machine.run(['ip', '-4', 'route', 'show', 'table', 'all']),
  ]);
  const leased = rows(leases?.code === 0 ? leases.stdout : '').map(([, , , cidr]) => cidr?.split('/')[0]);
  return {
    addresses: machine.addresses().map((each) => (leased.includes(each.address) ? { ...each, leased: true } : each)),
    routes: [...mainRoutes(machine), ...policyRoutes(tables?.stdout)],
    hasIpv6DefaultRoute: rows(machine.read('/proc/net/ipv6_route')).some(
      (row) => /^0+$/.test(`${row[0]}${row[1]}`) && row.at(-1) !== 'lo',
    ),
    resolvers: Object.fromEntries(
      RESOLVER_FILES.filter(machine.resolve).map((file) => [
        file,
        rows(machine.read(file)).flatMap(([key, server]) => (key === 'nameserver' && server ? [server] : [])),
      ]),
    ),
    proxy: proxyOf(machine.env),
  };
}

function mainRoutes(machine: Machine): Route[] {
  return rows(machine.read('/proc/net/route'))
    .slice(1)
    .sort((a, b) => Number(a[6]) - Number(b[6]))
    .map(([name = '', destination = '', , , , , , mask = '']) => {
      const prefix = Number.parseInt(mask, 16).toString(2).replaceAll('0', '').length;
      return { to: `${Buffer.from(destination, 'hex').reverse().join('.')}/${prefix}`, interface: name };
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
