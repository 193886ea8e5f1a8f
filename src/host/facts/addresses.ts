import ipaddr from 'ipaddr.js';
import { ANYWHERE } from './firewall.ts';
import { RESOLVER_FILES } from './network.ts';
import type { Address, HostFacts, Route } from './types.ts';

/** Carries the placeholder default route. */
export const PLACEHOLDER_INTERFACE = 'slipway0';
/** What k3s makes. */
export const CLUSTER_INTERFACE = /^(cni0|flannel[.-].*|kube-ipvs0)$/;
/** These lead only to this host's own containers and VMs. */
const INTERNAL_INTERFACE = /^(docker|br-[0-9a-f]{12}$|veth|virbr|lx[cd]br|incusbr|podman|cni|cali|cilium|vboxnet)/;
const VPN_INTERFACE = /^(tailscale|wg|u?tun|tap|zt|ppp)/;
/** VirtualBox and QEMU give this address to every VM behind their NAT. */
export const SHARED_NAT_ADDRESS = '10.0.2.15';

const asRange = (text: string): string => (text.includes('/') ? text : `${text}/32`);
const prefixOf = (range: string): number => Number(asRange(range).split('/')[1]);

export const isIpv4 = (address: string): boolean => ipaddr.IPv4.isValidFourPartDecimal(address);

/** Whether one IPv4 range holds all of another range, or an address. */
export function contains(outer: string, inner: string): boolean {
  if (![outer, inner].every((range) => ipaddr.IPv4.isValidCIDR(asRange(range)))) return false;
  const [address, prefix] = ipaddr.IPv4.parseCIDR(asRange(inner));
  return prefix >= prefixOf(outer) && address.match(ipaddr.IPv4.parseCIDR(asRange(outer)));
}

export const overlap = (a: string, b: string): boolean => contains(a, b) || contains(b, a);

export function networkOf(range: string): string {
  return `${ipaddr.IPv4.networkAddressFromCIDR(asRange(range))}/${prefixOf(range)}`;
}

const kindOf = (address: string): string => (ipaddr.isValid(address) ? ipaddr.parse(address).range() : 'invalid');

/** Whatever is not known to be private, since this decides what is warned of and left closed. */
export function isPublic(address: string): boolean {
  return !['private', 'carrierGradeNat', 'uniqueLocal', 'linkLocal', 'loopback'].includes(kindOf(address));
}

export function addressEntry(address: string | undefined, { network }: HostFacts): Address | undefined {
  const normal = address && ipaddr.isValid(address) ? ipaddr.parse(address).toString() : address;
  return network.addresses.find((each) => each.address === normal);
}

export function defaultRoute({ network }: HostFacts): Route | undefined {
  return network.routes.find(({ to }) => to === ANYWHERE);
}

/** The most specific route to an IPv4 address. */
export function routeTo(address: string, { network }: HostFacts): Route | undefined {
  return network.routes.filter(({ to }) => contains(to, address)).sort((a, b) => prefixOf(b.to) - prefixOf(a.to))[0];
}

/** The addresses at which another machine might reach this one, the best for a node first. */
export function nodeAddresses(facts: HostFacts): Address[] {
  const outward = defaultRoute(facts)?.interface;
  const usable = facts.network.addresses.filter(
    ({ interface: name, address }) =>
      kindOf(address) !== 'linkLocal' &&
      name !== PLACEHOLDER_INTERFACE &&
      !CLUSTER_INTERFACE.test(name) &&
      (name === outward || !INTERNAL_INTERFACE.test(name)),
  );
  const rank = ({ interface: name, address }: Address): number => {
    if (!isIpv4(address)) return 7;
    if (VPN_INTERFACE.test(name)) return 6;
    if (isPublic(address)) return name === outward ? 3 : 4;
    // A private address beside a public one, such as DigitalOcean's anchor address, reaches no other machine.
    if (usable.some((each) => each.interface === name && isIpv4(each.address) && isPublic(each.address))) return 5;
    if (address === SHARED_NAT_ADDRESS) return 2;
    return name === outward ? 0 : 1;
  };
  return usable.sort((a, b) => rank(a) - rank(b));
}

export interface UsedRange {
  range: string;
  /** For a sentence: "the route to 10.42.0.0/23 on eth0". */
  what: string;
  interface?: string;
}

/** All that this host would lose touch with if a cluster took the same addresses. */
export function usedRanges({ network }: HostFacts): UsedRange[] {
  return [
    // Wider routes are default routes, or the halves of one that a VPN sets.
    ...network.routes
      .filter(({ to }) => prefixOf(to) >= 8)
      .map((route) => ({ range: route.to, what: `the route to ${route.to} on ${route.interface}`, ...route })),
    ...network.addresses.map((each) => ({
      range: `${each.address}/${each.prefix}`,
      what: `the address ${each.address}/${each.prefix} of ${each.interface}`,
      interface: each.interface,
    })),
    ...Object.values(network.resolvers)
      .flat()
      .map((server) => ({ range: server, what: `the name server ${server}` })),
  ];
}

/** The first resolver file whose servers a pod can reach. */
export function podResolverFile({ network }: HostFacts): string | undefined {
  return RESOLVER_FILES.find((file) => {
    const servers = network.resolvers[file] ?? [];
    return servers.length > 0 && servers.every((server) => kindOf(server) !== 'loopback');
  });
}
