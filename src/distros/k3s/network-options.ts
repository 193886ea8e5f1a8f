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

/** Returns k3s's default CIDR ranges on this host. They have the IP family of the node's first address. */
export function usualRanges(
  nodeIp: string | undefined,
  machine: Machine = thisMachine(),
): { pods: string; services: string } {
  const leadsOut = (family: Family): boolean => kernelRoutes(machine).some(({ to }) => to === ANYWHERE[family]);
  // Without node-ip, k3s uses an address on a default route, and prefers IPv4.
  const isIpv6 = nodeIp ? familiesOf(nodeIp)[0] === 'IPv6' : !leadsOut('IPv4') && leadsOut('IPv6');
  return isIpv6 ? K3S_IPV6_RANGES : K3S_RANGES;
}

/** k3s's options for this node's addresses and, on a server, for the cluster's network. */
export function networkOptions({ settings, facts }: LocalCluster, role: Role): Record<string, unknown> {
  const { nodeIp, nodeExternalIp, publicAddress, podCidr, serviceCidr } = settings;
  const [family] = familiesOf(serviceCidr);
  const podsIpv6 = inFamily(podCidr, 'IPv6');
  // Replies cannot be routed to a private range without masquerading. An existing cluster keeps its current setting.
  const masquerades =
    podsIpv6 &&
    !isPublic(podsIpv6.replace(/\/.*/, '')) &&
    (!facts.k3sRole || isOn(sourcedOptions(), 'flannel-ipv6-masq'));
  return {
    'node-ip': nodeIp,
    'node-external-ip': nodeExternalIp,
    // With node-ip alone, flannel would still use the default route's interface.
    'flannel-iface': nodeIp && addressEntry(listOf(nodeIp)[0], facts)?.interface,
    ...(role === 'server' && {
      'tls-san': [...new Set([publicAddress, nodeIp, nodeExternalIp].flatMap(listOf))],
      'cluster-cidr': podCidr,
      'service-cidr': serviceCidr,
      'cluster-dns': dnsAddresses(serviceCidr).join() || undefined,
      'flannel-backend': settings.wireguard ? 'wireguard-native' : undefined,
      // k3s advertises the first address, but the API server accepts only an address in the Services' primary IP
      // family.
      'advertise-address':
        familiesOf(nodeExternalIp ?? nodeIp)[0] === family ? undefined : inFamily(nodeExternalIp ?? nodeIp, family),
    }),
    // These options must be the same on all servers, so the other servers copy them from the first.
    ...(isFirstServer({ role, settings }) && {
      'flannel-external-ip': nodeExternalIp ? true : undefined,
      'flannel-ipv6-masq': masquerades || undefined,
    }),
  };
}

/** Returns the cluster DNS addresses that k3s would choose. */
export function dnsAddresses(serviceCidr: string | undefined): string[] {
  return listOf(serviceCidr).flatMap((range) => (ipaddr.isValidCIDR(range) ? nthAddress(range, 10) : []));
}

/** An IPv6 address can be written in many ways. */
export function isSameNetwork(a: string | undefined, b: string | undefined): boolean {
  const plain = (joined = ''): string =>
    joined.replace(/[\da-f]*:[\da-f:]+/gi, (text) => (ipaddr.isValid(text) ? ipaddr.parse(text).toString() : text));
  return plain(a) === plain(b);
}
