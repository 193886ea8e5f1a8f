import { fail, pass, warn } from '../../engine/findings.ts';
import * as addresses from '../../host/facts/addresses.ts';
import {
  ETCD_PORTS,
  INGRESS_PORTS,
  SERVER_PORTS,
  VXLAN_PORT,
  WIREGUARD_PORT,
  WORKER_PORTS,
} from '../../host/facts/ports.ts';
import type { HostFacts, Listener } from '../../host/facts/types.ts';
import { bootService } from '../boot-service.ts';
import { type Check, isFirstServer, listed, mendable, runsEtcd, type Situation, type Verdict } from '../check.ts';

export const nodeName: Check = ({ type, settings: { nodeName } }) => {
  if (type !== 'k3s') return undefined;
  if (!/^localhost(\.|$)/.test(nodeName ?? '')) return pass('node.name', `The node is named ${nodeName}.`);
  const message = `The node would be named ${nodeName}, and no two nodes may share a name.`;
  return warn('node.name', message, 'Choose one with --node-name.');
};

export const nodeAddress: Check = ({ type, facts, settings: { nodeIp }, present }) => {
  const id = 'node.address';
  if (type !== 'k3s') return undefined;
  const usable = addresses
    .nodeAddresses(facts)
    .filter(({ address }) => addresses.isIpv4(address) === addresses.isIpv4(nodeIp ?? '0.0.0.0'));
  const has = listed(usable.map((each) => `${each.address} on ${each.interface}`)) || 'none';
  if (!nodeIp) return fail(id, 'This host has no network address.', 'Give one of its interfaces an address.');
  const own = addresses.addressEntry(nodeIp, facts);
  if (!own && present) {
    const fix = `Give the host ${nodeIp} again, as a static address or a DHCP reservation; or move the node with --node-ip.`;
    return fail(id, `The node's recorded address is ${nodeIp}, but the host now has ${has}.`, fix);
  }
  if (!own) {
    const fix = 'Give one of those to --node-ip. An address in front of NAT goes to --public-address.';
    return fail(id, `${nodeIp} is not an address of this host, which has ${has}.`, fix);
  }

  const uses = `The node uses ${nodeIp} on ${own.interface}`;
  if (nodeIp === addresses.SHARED_NAT_ADDRESS) {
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
  if (!facts.cloud || !nodeIp || addresses.isPublic(nodeIp)) return undefined;
  return warn(
    id,
    `The API's certificate will name ${nodeIp}, which cannot be reached from outside ${facts.cloud}.`,
    'For kubectl or workers elsewhere, give the address that they will use to --public-address.',
  );
};

export const exposure: Check = ({ type, role, facts, settings: { nodeIp, wireguard } }) => {
  const id = 'network.exposure';
  if (type !== 'k3s') return undefined;
  const facing = addresses
    .nodeAddresses(facts)
    .find(
      ({ address }) => addresses.isPublic(address) && (addresses.isIpv4(address) || address === nodeIp || facts.cloud),
    );
  if (!facing) return pass(id, 'No interface has a public IPv4 address.');

  const ports = role === 'server' ? '6443/tcp, 10250/tcp and 8472/udp' : '10250/tcp and 8472/udp';
  const inTheClear = !!nodeIp && addresses.isPublic(nodeIp) && !wireguard;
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

export const defaultRoute: Check = ({ type, facts }) => {
  const id = 'network.default-route';
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  const route = addresses.defaultRoute(facts);
  if (route) return pass(id, `The default route is through ${route.interface}.`);
  if (facts.network.hasIpv6DefaultRoute && !facts.network.addresses.some(({ address }) => addresses.isIpv4(address))) {
    return pass(id, 'The default route is over IPv6.');
  }
  const message = 'There is no default route, without which k3s does not start and Services cannot be reached.';
  return mendable('fail', id, message, bootService('slipway-default-route', facts));
};

function rangeVerdict(what: 'pod' | 'service', range: string, situation: Situation): Verdict {
  const { facts, present } = situation;
  const id = `network.${what}-range`;
  const isClusters = (used: addresses.UsedRange): boolean => addresses.CLUSTER_INTERFACE.test(used.interface ?? '');
  // host-gw routes the other nodes' pods through an ordinary interface.
  const isOwn = (used: addresses.UsedRange): boolean =>
    isClusters(used) || (used.what.startsWith('the route') && addresses.contains(range, used.range));
  const clashes = addresses
    .usedRanges(facts)
    .filter((used) => addresses.overlap(range, used.range) && !(present && isOwn(used)));
  const clash = clashes.find((used) => !isClusters(used)) ?? clashes[0];
  if (!clash) return pass(id, `The ${what} range ${range} is free.`);

  const message = `The ${what} range ${range} overlaps ${clash.what}, which this host would lose touch with.`;
  if (present) return warn(id, message, "Move that network: a cluster's ranges cannot be changed.");
  if (isClusters(clash)) {
    return fail(id, message, `If an earlier cluster left it, run \`sudo ip link delete ${clash.interface}\`.`);
  }
  return fail(
    id,
    message,
    !isFirstServer(situation)
      ? `The range is the server's. Move this host to another network, or make the cluster with another --${what}-cidr.`
      : `Give another --${what}-cidr, or leave it out (with --unset ${what}-cidr, if it is remembered) to get a free one.`,
  );
}

export const ranges: Check = (situation) => {
  const { podCidr, serviceCidr } = situation.settings;
  if (!podCidr || !serviceCidr) return undefined;
  const message = `The service range ${serviceCidr} overlaps the pod range ${podCidr}.`;
  return [
    rangeVerdict('pod', podCidr, situation),
    addresses.overlap(podCidr, serviceCidr)
      ? fail('network.service-range', message, 'Give another --service-cidr, or leave it out to get a free one.')
      : rangeVerdict('service', serviceCidr, situation),
  ];
};

export const nameServers: Check = ({ type, facts }) => {
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  const file = addresses.podResolverFile(facts);
  if (file) return pass('network.dns', `Pods resolve outside names through the servers in ${file}.`);
  return warn(
    'network.dns',
    '/etc/resolv.conf names no server that a pod can reach, so k3s falls back to public DNS.',
    'To resolve private names, list their servers in a file, and name it as resolv-conf in --distro-config.',
  );
};

function listenersOn(ports: number[], protocol: Listener['protocol'], { listeners }: HostFacts): Listener[] {
  return ports.flatMap((port) => listeners.find((each) => each.port === port && each.protocol === protocol) ?? []);
}

function holder({ owner }: Listener): string {
  return owner ? `${owner.name} (process ${owner.pid}${owner.unit ? `, ${owner.unit}` : ''})` : 'another program';
}

function howToFree({ owner, port, protocol }: Listener): string {
  if (!owner) return `Find it with \`sudo ss -lnp --${protocol} sport = :${port}\` and stop it`;
  if (owner.unit?.includes('microk8s')) return 'Remove MicroK8s with `sudo snap remove microk8s`';
  if (owner.name === 'docker-proxy') return 'Stop the container that publishes it (see `docker ps`)';
  return owner.unit ? `Stop it with \`sudo systemctl disable --now ${owner.unit}\`` : 'Stop it';
}

export const clusterPorts: Check = (situation) => {
  const { type, role, facts, settings, present } = situation;
  if (type !== 'k3s') return undefined;
  const ports = [...(role === 'server' ? SERVER_PORTS : WORKER_PORTS), ...(runsEtcd(situation) ? ETCD_PORTS : [])];
  const isForeign = ({ owner }: Listener): boolean => !!owner?.unit && !owner.unit.startsWith('k3s');
  const taken = [
    ...listenersOn(ports, 'tcp', facts),
    ...listenersOn([settings.wireguard ? WIREGUARD_PORT : VXLAN_PORT], 'udp', facts),
  ].filter((listener) => !present || isForeign(listener));
  if (taken.length === 0) return pass('port.cluster', "No other program has k3s's ports.");
  return taken.map((listener) =>
    fail(
      `port.${listener.port}`,
      `k3s needs port ${listener.port}/${listener.protocol}, and ${holder(listener)} has it.`,
      `${howToFree(listener)}.`,
    ),
  );
};

export const ingressPorts: Check = ({ type, role, facts, settings, present }) => {
  if (type !== 'k3s' || settings.ingress === false) return undefined;
  const taken = listenersOn(INGRESS_PORTS, 'tcp', facts);
  if (taken.length === 0) return pass('port.ingress', `Ports ${listed(INGRESS_PORTS)} are free for the ingress.`);
  return taken.map((listener) => {
    const id = `port.${listener.port}`;
    const keep = isFirstServer({ role, settings })
      ? 'Keep it with --no-ingress'
      : `If the cluster has no ingress, pass --skip-check ${id}`;
    return (present ? warn : fail)(
      id,
      `${holder(listener)} serves port ${listener.port}. k3s's ingress takes that port's traffic, with no error.`,
      `${keep}. Otherwise: ${howToFree(listener)}.`,
    );
  });
};
