import { fail, pass, warn } from '../../engine/findings.ts';
import { addressEntry, isIpv4, isPublic, nodeAddresses, SHARED_NAT_ADDRESS } from '../../host/facts/addresses.ts';
import { type Check, listed } from '../check.ts';

export const nodeName: Check = ({ type, settings: { nodeName } }) => {
  if (type !== 'k3s') return undefined;
  if (!/^localhost(\.|$)/.test(nodeName ?? '')) return pass('node.name', `The node is named ${nodeName}.`);
  const message = `The node would be named ${nodeName}, and no two nodes may share a name.`;
  return warn('node.name', message, 'Choose one with --node-name.');
};

export const nodeAddress: Check = ({ type, facts, settings: { nodeIp }, present }) => {
  const id = 'node.address';
  if (type !== 'k3s') return undefined;
  const usable = nodeAddresses(facts).filter(({ address }) => isIpv4(address) === isIpv4(nodeIp ?? '0.0.0.0'));
  const has = listed(usable.map((each) => `${each.address} on ${each.interface}`)) || 'none';
  if (!nodeIp) return fail(id, 'This host has no network address.', 'Give one of its interfaces an address.');
  const own = addressEntry(nodeIp, facts);
  if (!own && present) {
    const fix = `Give the host ${nodeIp} again, as a static address or a DHCP reservation; or move the node with --node-ip.`;
    return fail(id, `The node's recorded address is ${nodeIp}, but the host now has ${has}.`, fix);
  }
  if (!own) {
    const fix = 'Give one of those to --node-ip. An address in front of NAT goes to --public-address.';
    return fail(id, `${nodeIp} is not an address of this host, which has ${has}.`, fix);
  }

  const uses = `The node uses ${nodeIp} on ${own.interface}`;
  if (nodeIp === SHARED_NAT_ADDRESS) {
    const fix = 'Before adding nodes, give the VM a second interface and pass its address to --node-ip.';
    return warn(id, `${uses}, which every VM behind this kind of NAT has.`, fix);
  }
  // A cloud always leases the same address.
  if (own.leased && !facts.cloud) {
    const fix = 'Reserve it in the DHCP server, or make it static.';
    return warn(id, `${uses}, which is leased by DHCP. The cluster breaks if it changes.`, fix);
  }
  const others = usable.filter((each) => each.interface !== own.interface).map(({ address }) => address);
  return pass(id, others.length > 0 ? `${uses}; --node-ip can choose ${others.join(' or ')}.` : `${uses}.`);
};

export const publicAddress: Check = ({ type, role, facts, settings: { publicAddress, nodeIp } }) => {
  const id = 'node.public-address';
  if (type !== 'k3s' || role !== 'server') return undefined;
  if (publicAddress) return pass(id, `${publicAddress} goes into the API's certificate and the join line.`);
  if (!facts.cloud || !nodeIp || isPublic(nodeIp)) return undefined;
  return warn(
    id,
    `The API's certificate will name ${nodeIp}, which cannot be reached from outside ${facts.cloud}.`,
    'For kubectl or workers elsewhere, give the address that they will use to --public-address.',
  );
};

export const exposure: Check = ({ type, role, facts, settings: { nodeIp, wireguard } }) => {
  const id = 'network.exposure';
  if (type !== 'k3s') return undefined;
  const facing = nodeAddresses(facts).find(
    ({ address }) => isPublic(address) && (isIpv4(address) || address === nodeIp || facts.cloud),
  );
  if (!facing) return pass(id, 'No interface has a public IPv4 address.');

  const ports = role === 'server' ? '6443/tcp, 10250/tcp and 8472/udp' : '10250/tcp and 8472/udp';
  const inTheClear = !!nodeIp && isPublic(nodeIp) && !wireguard;
  const concerns = [
    !facts.firewall && {
      risk: `${ports} will face the public address ${facing.address} on ${facing.interface}.`,
      fix: "Close those ports to all but your nodes in ufw, firewalld or your provider's firewall.",
    },
    inTheClear && {
      risk: 'Traffic between nodes will cross a public network unencrypted.',
      fix: 'Install the server with --wireguard, or give --node-ip a private address.',
    },
  ].filter((concern) => concern !== false);
  if (concerns.length === 0) return pass(id, `${facts.firewall?.program} guards the public address ${facing.address}.`);
  return warn(id, concerns.map(({ risk }) => risk).join(' '), concerns.map(({ fix }) => fix).join(' '));
};
