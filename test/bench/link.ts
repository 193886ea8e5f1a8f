// A slow link between one lab host and the rest of the lab.
import { readFileSync } from 'node:fs';
import type { Lab } from '../lab/lab.ts';

/** Both apply in each direction, so a round trip takes twice the delay. */
export type LinkSpeed = { megabits: number; delayMs: number };

export function requireLinkTools() {
  if (!Bun.which('wirefilter') || !Bun.which('vde_switch')) {
    throw new Error("This benchmark needs Debian's vde-switch and vde-wirefilter.");
  }
}

/**
 * The kernel's token bucket limits the rate, with a queue of 50 ms as a router has.
 * wirefilter adds the delay, because not every kernel has netem.
 */
export async function slowLink(lab: Lab, address: string, { megabits, delayMs }: LinkSpeed) {
  const n = address.split('.').at(-1);
  const hub = `${lab.bridge.directory}/hub${n}`;
  await lab.bridge.must(`ip link add slow${n} type bridge
    for tap in near${n} far${n}; do
      ip tuntap add $tap mode tap
      tc qdisc add dev $tap root tbf rate ${megabits}mbit burst 64k latency 50ms
    done
    ip link set v${n}-0 master slow${n}; ip link set near${n} master slow${n} up; ip link set far${n} master br0 up
    ip link set slow${n} up
    vde_switch --daemon --hub --tap near${n} --sock ${hub} </dev/null >${hub}.log 2>&1
    setsid -f sh -c 'sleep infinity | wirefilter -v ${hub}:tap://far${n} -d ${delayMs}' </dev/null >>${hub}.log 2>&1`);
  return {
    /** The bytes that have reached the host so far, with their packet headers. */
    received() {
      const devices = readFileSync(`/proc/${lab.bridge.pid}/net/dev`, 'utf8');
      return Number(new RegExp(`\\bnear${n}: *(\\d+)`).exec(devices)[1]);
    },
  };
}
