import ipaddr from 'ipaddr.js';
import { ANYWHERE, asRange, type Family, familyOf, prefixOf } from './families.ts';
import { RESOLVER_FILES } from './network.ts';
import type { Address, HostFacts, Route } from './types.ts';

/** This interface has the placeholder default route. */
export const PLACEHOLDER_INTERFACE = 'slipway0';
/** This interface has a server's external address. */
export const EXTERNAL_INTERFACE = 'slipway1';
/** The interfaces that k3s creates. */
export const CLUSTER_INTERFACE = /^(cni0|flannel[.-].*|kube-ipvs0)$/;
/** These lead only to this host's own containers and VMs. */
const INTERNAL_INTERFACE = /^(docker|br-[0-9a-f]{12}$|veth|virbr|lx[cd]br|incusbr|podman|cni|cali|cilium|vboxnet)/;
const VPN_INTERFACE = /^(tailscale|wg|u?tun|tap|zt|ppp)/;
/** VirtualBox and QEMU give this address to every VM behind their NAT. */
export const SHARED_NAT_ADDRESS = '10.0.2.15';

export const isIpv4 = (address: string): boolean => ipaddr.IPv4.isValidFourPartDecimal(address);

/** Whether a range contains all of another range, or an address. */
export function contains(outer: string, inner: string): boolean {
  const family = ipaddr[familyOf(outer)];
  if (familyOf(outer) !== familyOf(inner) || ![outer, inner].every((range) => family.isValidCIDR(asRange(range))))
    return false;
  const [address, prefix] = family.parseCIDR(asRange(inner));
  return prefix >= prefixOf(outer) && address.match(family.parseCIDR(asRange(outer)));
}

export const overlap = (a: string, b: string): boolean => contains(a, b) || contains(b, a);

export function nthAddress(range: string, offset: number): string {
  const bytes = ipaddr[familyOf(range)].networkAddressFromCIDR(asRange(range)).toByteArray();
  return ipaddr.fromByteArray(bytes.with(-1, ((bytes.at(-1) ?? 0) + offset) % 256)).toString();
}

export const networkOf = (range: string): string => `${nthAddress(range, 0)}/${prefixOf(range)}`;

/** Whether an address is in a subnet of this host, so that it is reached without a router. */
export function isOnLink(address: string, facts: HostFacts): boolean {
  return nodeAddresses(facts).some((own) => contains(`${own.address}/${own.prefix}`, address));
}

const kindOf = (address: string): string => (ipaddr.isValid(address) ? ipaddr.parse(address).range() : 'invalid');

/**
 * Any address that is not known to be private counts as public, because this decides on warnings and on which ports
 * stay closed.
 */
export function isPublic(address: string): boolean {
  return !['private', 'carrierGradeNat', 'uniqueLocal', 'linkLocal', 'loopback'].includes(kindOf(address));
}

export function addressEntry(address: string | undefined, { network }: HostFacts): Address | undefined {
  const normal = address && ipaddr.isValid(address) ? ipaddr.parse(address).toString() : address;
  return network.addresses.find((each) => each.address === normal);
}

export function defaultRoute({ network }: HostFacts, family: Family): Route | undefined {
  return network.routes.find(({ to }) => to === ANYWHERE[family]);
}

/** The most specific route to an address. */
export function routeTo(address: string, { network }: HostFacts): Route | undefined {
  return network.routes.filter(({ to }) => contains(to, address)).sort((a, b) => prefixOf(b.to) - prefixOf(a.to))[0];
}

/** The addresses at which another machine might reach this one. The best node IP comes first. */
export function nodeAddresses(facts: HostFacts): Address[] {
  const [outward, outward6] = [defaultRoute(facts, 'IPv4')?.interface, defaultRoute(facts, 'IPv6')?.interface];
  const usable = facts.network.addresses.filter(
    ({ interface: name, address }) =>
      kindOf(address) !== 'linkLocal' &&
      ![PLACEHOLDER_INTERFACE, EXTERNAL_INTERFACE].includes(name) &&
      !CLUSTER_INTERFACE.test(name) &&
      (name === outward || name === outward6 || !INTERNAL_INTERFACE.test(name)),
  );
  const rank = ({ interface: name, address, temporary }: Address): number => {
    if (temporary) return 12;
    if (!isIpv4(address))
      return VPN_INTERFACE.test(name) ? 11 : 7 + (isPublic(address) ? 2 : 0) + (name === outward6 ? 0 : 1);
    if (VPN_INTERFACE.test(name)) return 6;
    if (isPublic(address)) return name === outward ? 3 : 4;
    // A private address on the same interface as a public one, such as DigitalOcean's anchor IP, reaches no other
    // machine.
    if (usable.some((each) => each.interface === name && isIpv4(each.address) && isPublic(each.address))) return 5;
    if (address === SHARED_NAT_ADDRESS) return 2;
    return name === outward ? 0 : 1;
  };
  return usable.sort((a, b) => rank(a) - rank(b));
}

export interface UsedRange {
  range: string;
  /** A phrase for messages, such as "the route to 10.42.0.0/23 on eth0". */
  what: string;
  interface?: string;
}

/** The ranges that this host could no longer reach if a cluster used the same addresses. */
export function usedRanges({ network }: HostFacts): UsedRange[] {
  return [
    // Wider routes are default routes, or the two half-range routes that a VPN uses in place of one.
    ...network.routes
      .filter(({ to }) => prefixOf(to) >= (familyOf(to) === 'IPv4' ? 8 : 16))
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
