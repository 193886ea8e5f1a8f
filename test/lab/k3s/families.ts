// IPv4 and IPv6, and the combinations of them that k3s refuses.
import { isIPv6 } from 'node:net';

export const familyOf = (text) => (text.includes(':') ? 6 : 4);
export const inFamily = (items, family) => items.find((item) => familyOf(item) === family);
export const hostPort = (address, port) => `${isIPv6(address) ? `[${address}]` : address}:${port}`;
export const hostOf = (address) => address.replace(/:\d+$/, '').replace(/[[\]]/g, '');

/** Returns the node's addresses with the cluster's first family first, as k3s swaps them. */
export function checkFamilies({ ClusterIPRange, ServiceIPRange }, ips) {
  const [pods, services] = [ClusterIPRange.split(','), ServiceIPRange.split(',')];
  const refuse = (name, values) => {
    throw new Error(
      `cluster-cidr: [${pods.join(' ')}] and ${name}: [${values.join(' ')}], must share the same IP version (IPv4, IPv6 or dual-stack)`,
    );
  };
  if (pods.map(familyOf).join() !== services.map(familyOf).join()) refuse('service-cidr', services);
  if (!pods.every((range) => inFamily(ips, familyOf(range)))) refuse('node-ip', ips);
  return familyOf(ips[0]) === familyOf(pods[0]) ? ips : [...ips].reverse();
}
