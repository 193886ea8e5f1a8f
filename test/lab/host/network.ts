import { quote } from '../process.ts';
import type { HostOptions } from './spec.ts';

/** Returns the script that gives host number `n` a network namespace, connected to the lab's bridges. */
export function plugIn(name: string, n: number, { secondNic, defaultRoute = true }: HostOptions) {
  const nic = (index: number, address: string) => `
    ip link add v${n}-${index} type veth peer name eth${index} netns ${name}
    ip link set v${n}-${index} master br${index} up
    ip -n ${name} address add ${quote(address)} dev eth${index}
    ip -n ${name} link set eth${index} up`;
  const gateway = defaultRoute === 'eth1' ? 'dev eth1' : 'via 10.77.0.1';
  return `
    ip netns add ${name}
    ip -n ${name} link set lo up
    ip netns exec ${name} sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
    ${nic(0, `10.77.0.${n}/24`)}
    ${secondNic ? nic(1, secondNic === true ? `10.78.0.${n}/24` : secondNic) : ''}
    ${defaultRoute ? `ip -n ${name} route add default ${gateway}` : ''}`;
}

// The kernel removes a namespace's interfaces only after a delay, but a reboot needs their names immediately.
export const unplug = (name: string, n: number) => `
  for link in v${n}-0 v${n}-1; do ip link delete $link || true; done
  ip netns delete ${name} || true`;
