import ipaddr from 'ipaddr.js';
import { addressEntry, isPublic, nthAddress } from '../../host/facts/addresses.ts';
import { ANYWHERE, type Family, familiesOf, inFamily, listOf } from '../../host/facts/families.ts';
import { type Machine, thisMachine } from '../../host/facts/machine.ts';
import { kernelRoutes } from '../../host/facts/network.ts';
import { isFirstServer } from '../../preflight/check.ts';
import type { LocalCluster } from '../distro.ts';
import { isOn, sourcedOptions } from './in-force.ts';
import { K3S_RANGES, type Role } from './layout.ts';

export const K3S_IPV6_RANGES = { pods: 'fd00:42::/56', services: 'fd00:43::/112' };

/** What k3s on this host takes when it is given no ranges: those of the family of the node's first address. */
export function usualRanges(
  nodeIp: string | undefined,
  machine: Machine = thisMachine(),
): { pods: string; services: string } {
  const leadsOut = (family: Family): boolean => kernelRoutes(machine).some(({ to }) => to === ANYWHERE[family]);
  // Given no address, it takes one on a default route, and prefers IPv4.
  const isIpv6 = nodeIp ? familiesOf(nodeIp)[0] === 'IPv6' : !leadsOut('IPv4') && leadsOut('IPv6');
  return isIpv6 ? K3S_IPV6_RANGES : K3S_RANGES;
}

/** k3s's options for this node's addresses and, on a server, for the cluster's network. */
export function networkOptions({ settings, facts }: LocalCluster, role: Role): Record<string, unknown> {
  const { nodeIp, nodeExternalIp, publicAddress, podCidr, serviceCidr } = settings;
  const [family] = familiesOf(serviceCidr);
  const podsIpv6 = inFamily(podCidr, 'IPv6');
  // No router knows the way back to a private range. A cluster that was made without masquerading stays so.
  const masquerades =
    podsIpv6 &&
    !isPublic(podsIpv6.replace(/\/.*/, '')) &&
    (!facts.k3sRole || isOn(sourcedOptions(), 'flannel-ipv6-masq'));
  return {
    'node-ip': nodeIp,
    'node-external-ip': nodeExternalIp,
    // The address alone does not move flannel off the default route's interface.
    'flannel-iface': nodeIp && addressEntry(listOf(nodeIp)[0], facts)?.interface,
    ...(role === 'server' && {
      'tls-san': [...new Set([publicAddress, nodeIp, nodeExternalIp].flatMap(listOf))],
      'cluster-cidr': podCidr,
      'service-cidr': serviceCidr,
      'cluster-dns': dnsAddresses(serviceCidr).join() || undefined,
      'flannel-backend': settings.wireguard ? 'wireguard-native' : undefined,
      // k3s advertises the first address, and the API server takes only one of the Services' first family.
      'advertise-address':
        familiesOf(nodeExternalIp ?? nodeIp)[0] === family ? undefined : inFamily(nodeExternalIp ?? nodeIp, family),
    }),
    // These must be the same on all servers, so the others copy them.
    ...(isFirstServer({ role, settings }) && {
      'flannel-external-ip': nodeExternalIp ? true : undefined,
      'flannel-ipv6-masq': masquerades || undefined,
    }),
  };
}

/** As k3s chooses them. */
export function dnsAddresses(serviceCidr: string | undefined): string[] {
  return listOf(serviceCidr).flatMap((range) => (ipaddr.isValidCIDR(range) ? nthAddress(range, 10) : []));
}

/** An IPv6 address can be written in many ways. */
export function isSameNetwork(a: string | undefined, b: string | undefined): boolean {
  const plain = (joined = ''): string =>
    joined.replace(/[\da-f]*:[\da-f:]+/gi, (text) => (ipaddr.isValid(text) ? ipaddr.parse(text).toString() : text));
  return plain(a) === plain(b);
}
