import { type Finding, fail, pass } from '../engine/findings.ts';
import { addressEntry, nodeAddresses } from '../host/facts/addresses.ts';
import type { HostFacts } from '../host/facts/types.ts';

const ID = 'node.recorded-address';

/** After DHCP has moved a server, etcd no longer knows it, and nothing that k3s logs names the cause. */
export function compareAddress(recorded: string, facts: HostFacts): Finding {
  if (addressEntry(recorded, facts)) return pass(ID, `The host still has the node's recorded address, ${recorded}.`);
  const present = nodeAddresses(facts).map(({ address }) => address);
  return fail(
    ID,
    `The node's recorded address is ${recorded}, but the host now has ${present.join(', ') || 'none'}.`,
    `Give the host ${recorded} again, as a static address or a DHCP reservation; or restore a backup with --node-ip.`,
  );
}
