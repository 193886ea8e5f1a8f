import { API_PORT } from '../../distros/k3s/layout.ts';
import { fail, pass, warn } from '../../engine/findings.ts';
import * as addresses from '../../host/facts/addresses.ts';
import { familiesOf, familyOf, inFamily, listOf } from '../../host/facts/families.ts';
import {
  ETCD_LOCAL_PORTS,
  ETCD_PORTS,
  INGRESS_PORTS,
  SERVER_PORTS,
  VXLAN_PORT,
  WIREGUARD_PORTS,
  WORKER_PORTS,
} from '../../host/facts/ports.ts';
import type { HostFacts, Listener } from '../../host/facts/types.ts';
import { bootService, withoutBootService } from '../boot-service.ts';
import { type Check, isFirstServer, listed, mendable, runsEtcd, type Situation, type Verdict } from '../check.ts';
import { hasOwnPlugin } from './families.ts';

export const nodeName: Check = ({ type, settings: { nodeName } }) => {
  if (type !== 'k3s') return undefined;
  if (!/^localhost(\.|$)/.test(nodeName ?? '')) return pass('node.name', `The node is named ${nodeName}.`);
  const message = `The node would be named ${nodeName}, and no two nodes may share a name.`;
  return warn('node.name', message, 'Choose one with --node-name.');
};

export const nodeAddress: Check = (situation) => {
  const id = 'node.address';
  const { type, facts, settings } = situation;
  if (type !== 'k3s') return undefined;
  const verdicts = listOf(settings.nodeIp).map((address) => addressVerdict(address, situation));
  const worst = verdicts.find(({ level }) => level === 'fail') ?? verdicts.find(({ level }) => level === 'warn');
  if (verdicts.length > 0) return worst ?? pass(id, verdicts.map(({ message }) => message).join(' '));
  // The IP families check reports a host that only has addresses of the other family.
  if (addresses.nodeAddresses(facts).length > 0) return undefined;
  return fail(id, 'This host has no network address.', 'Give one of its interfaces an address.');
};

function addressVerdict(nodeIp: string, { facts, present }: Situation): Verdict {
  const id = 'node.address';
  const usable = addresses.nodeAddresses(facts).filter(({ address }) => familyOf(address) === familyOf(nodeIp));
  const has = listed(usable.map((each) => `${each.address} on ${each.interface}`)) || 'none';
  const own = addresses.addressEntry(nodeIp, facts);
  if (!own && facts.network.onLoopback?.includes(nodeIp)) {
    const message = `The node uses ${nodeIp} on lo, which flannel cannot use, so pod traffic takes another interface.`;
    return warn(id, message, 'If it must use that address, move the address to a dummy interface.');
  }
  if (!own && present) {
    const fix = `Assign ${nodeIp} to the host again, as a static address or a DHCP reservation. Or pass the new address to --node-ip.`;
    return fail(id, `The node's recorded address is ${nodeIp}, but the host now has ${has}.`, fix);
  }
  if (!own) {
    const fix =
      'Pass one of these addresses to --node-ip. Pass a public NAT address to --node-external-ip, or to --public-address if only kubectl needs it.';
    return fail(id, `${nodeIp} is not an address of this host, which has ${has}.`, fix);
  }

  const uses = `The node uses ${nodeIp} on ${own.interface}`;
  if (nodeIp === addresses.SHARED_NAT_ADDRESS) {
    const fix = 'Before adding nodes, give the VM a second interface and pass its address to --node-ip.';
    return warn(id, `${uses}, which every VM behind this kind of NAT has.`, fix);
  }
  if (own.temporary) return warn(id, `${uses}, which is temporary.`, 'Pass a permanent address to --node-ip.');
  // A cloud always leases the same address.
  if (own.leased && !facts.cloud) {
    const fix = 'Reserve it in the DHCP server, or make it static.';
    return warn(id, `${uses}, which is leased by DHCP. The cluster breaks if it changes.`, fix);
  }
  const others = usable.filter((each) => each.interface !== own.interface).map(({ address }) => address);
  return pass(id, others.length > 0 ? `${uses}; --node-ip can choose ${others.join(' or ')}.` : `${uses}.`);
}

export const publicAddress: Check = ({ type, role, facts, settings: { publicAddress, nodeIp, nodeExternalIp } }) => {
  const id = 'node.public-address';
  if (type !== 'k3s' || role !== 'server') return undefined;
  const isPrivate = !!nodeIp && !nodeExternalIp && !listOf(nodeIp).some(addresses.isPublic);
  const workers = 'Workers in another network need --node-external-ip and --wireguard.';
  if (publicAddress) {
    const message = `${publicAddress} is added to the API's certificate and used in the join command.`;
    return pass(id, isPrivate && !listOf(nodeIp).includes(publicAddress) ? `${message} ${workers}` : message);
  }
  if (!facts.cloud || !isPrivate) return undefined;
  return warn(
    id,
    `The API's certificate will be issued for ${nodeIp}, which cannot be reached from outside ${facts.cloud}.`,
    `To use kubectl from another network, pass the public address to --public-address. ${workers}`,
  );
};

export const externalAddress: Check = (situation) => {
  const id = 'node.external-ip';
  const { type, role, facts, settings, usersOptions } = situation;
  const { nodeExternalIp, serviceCidr, wireguard } = settings;
  if (type !== 'k3s') return undefined;
  if (!nodeExternalIp) {
    const stale = facts.network.addresses.find(
      (each) => each.interface === addresses.EXTERNAL_INTERFACE && !each.address.startsWith('fe80:'),
    );
    if (!stale || usersOptions?.['node-external-ip']?.includes(stale.address)) return undefined;
    const message = `This host still has its former external address, ${stale.address}, so it cannot reach the host that uses that address now.`;
    return mendable('warn', id, message, withoutBootService('slipway-external-ip', facts));
  }
  const [family] = familiesOf(serviceCidr);
  const advertised = inFamily(nodeExternalIp, family);
  if (role === 'server' && !advertised) {
    const message = `The API is advertised over ${family}, and --node-external-ip has no such address.`;
    return fail(id, message, 'Add an address of that family to --node-external-ip, or remove the flag.');
  }
  const hasOwnVpn = !!(usersOptions?.['vpn-auth'] ?? usersOptions?.['vpn-auth-file']);
  if (isFirstServer(situation) && !wireguard && !hasOwnPlugin(situation) && !hasOwnVpn) {
    const message = `Pod traffic through ${nodeExternalIp} needs WireGuard: VXLAN does not cross NAT, and has no authentication.`;
    return fail(id, message, 'Add --wireguard. If the cluster has other nodes already, restart them afterwards.');
  }
  if (role === 'worker' || addresses.addressEntry(advertised, facts)) {
    return pass(id, `Nodes in other networks reach this one at ${nodeExternalIp}.`);
  }
  const message = `This server's own pods will connect to the API at ${advertised}, which needs hairpin NAT, and many routers do not support that.`;
  const line = `ip address add ${advertised} dev ${addresses.EXTERNAL_INTERFACE}${family === 'IPv6' ? ' nodad' : ''}`;
  return mendable('warn', id, message, bootService('slipway-external-ip', facts, [line]));
};

export const exposure: Check = (situation) => {
  const id = 'network.exposure';
  const { type, role, facts, apiPort = API_PORT } = situation;
  const { nodeIp, wireguard } = situation.settings;
  if (type !== 'k3s') return undefined;
  const facing = addresses
    .nodeAddresses(facts)
    .find(
      ({ address }) =>
        addresses.isPublic(address) && (addresses.isIpv4(address) || listOf(nodeIp).includes(address) || facts.cloud),
    );
  if (!facing) return pass(id, 'No interface has a public IPv4 address.');

  const wireguardPorts = familiesOf(nodeIp).map((family) => (family === 'IPv6' ? '51821/udp' : '51820/udp'));
  const tunnel = hasOwnPlugin(situation) ? ["your network plugin's ports"] : wireguard ? wireguardPorts : ['8472/udp'];
  const ports = listed([...(role === 'server' ? [`${apiPort}/tcp`] : []), '10250/tcp', ...tunnel]);
  const inTheClear = listOf(nodeIp).some(addresses.isPublic) && !wireguard && !hasOwnPlugin(situation);
  const concerns = [
    !facts.firewall && {
      risk: `${ports} will be exposed on the public address ${facing.address} on ${facing.interface}.`,
      fix: "Close those ports to all but your nodes in ufw, firewalld or your provider's firewall.",
    },
    inTheClear && {
      risk: 'Traffic between nodes will cross a public network unencrypted.',
      fix: 'Install the server with --wireguard, or pass a private address to --node-ip.',
    },
  ].filter((concern) => concern !== false);
  if (concerns.length === 0)
    return pass(id, `${facts.firewall?.program} protects the public address ${facing.address}.`);
  return warn(id, concerns.map(({ risk }) => risk).join(' '), concerns.map(({ fix }) => fix).join(' '));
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

  const message = `The ${what} range ${range} overlaps ${clash.what}, which this host could no longer reach.`;
  if (present) return warn(id, message, "Move that network: a cluster's ranges cannot be changed.");
  if (isClusters(clash)) {
    return fail(id, message, `If an earlier cluster left it, run \`sudo ip link delete ${clash.interface}\`.`);
  }
  return fail(
    id,
    message,
    !isFirstServer(situation)
      ? `The range is the server's. Move this host to another network, or create the cluster with another --${what}-cidr.`
      : `Pass another --${what}-cidr, or omit it (with --unset ${what}-cidr, if it is remembered) to get a free one.`,
  );
}

export const ranges: Check = (situation) => {
  const { podCidr, serviceCidr } = situation.settings;
  if (!podCidr || !serviceCidr) return undefined;
  const serviceVerdict = (range: string): Verdict => {
    const pods = listOf(podCidr).find((each) => addresses.overlap(each, range));
    if (!pods) return rangeVerdict('service', range, situation);
    const message = `The service range ${range} overlaps the pod range ${pods}.`;
    return fail('network.service-range', message, 'Pass another --service-cidr, or omit it to get a free one.');
  };
  return [
    ...listOf(podCidr).map((range) => rangeVerdict('pod', range, situation)),
    ...listOf(serviceCidr).map(serviceVerdict),
  ];
};

export const nameServers: Check = ({ type, facts, usersOptions }) => {
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  const file = usersOptions?.['resolv-conf']?.at(-1) ?? addresses.podResolverFile(facts);
  if (file) return pass('network.dns', `Pods resolve external names through the servers in ${file}.`);
  return warn(
    'network.dns',
    '/etc/resolv.conf lists no name server that a pod can reach, so k3s falls back to public DNS.',
    'To resolve private names, list their servers in a file, and set resolv-conf in --distro-config to that file.',
  );
};

function listenersOn(ports: number[], protocol: Listener['protocol'], { listeners }: HostFacts): Listener[] {
  return ports.flatMap((port) => listeners.find((each) => each.port === port && each.protocol === protocol) ?? []);
}

function holder({ owner }: Listener): string {
  return owner ? `${owner.name} (process ${owner.pid}${owner.unit ? `, ${owner.unit}` : ''})` : 'another process';
}

function howToFree({ owner, port, protocol }: Listener): string {
  if (!owner) return `Find it with \`sudo ss -lnp --${protocol} sport = :${port}\` and stop it`;
  if (owner.unit?.includes('microk8s')) return 'Remove MicroK8s with `sudo snap remove microk8s`';
  if (owner.name === 'docker-proxy') return 'Stop the container that publishes it (see `docker ps`)';
  return owner.unit ? `Stop it with \`sudo systemctl disable --now ${owner.unit}\`` : 'Stop it';
}

export const clusterPorts: Check = (situation) => {
  const { type, role, facts, settings, present, apiPort = API_PORT } = situation;
  if (type !== 'k3s') return undefined;
  // The API server itself listens on the next port.
  const onServer = SERVER_PORTS.map((port) =>
    port === API_PORT ? apiPort : port === API_PORT + 1 ? apiPort + 1 : port,
  );
  const ports = [
    ...(role === 'server' ? onServer : WORKER_PORTS),
    ...(runsEtcd(situation) ? [...ETCD_PORTS, ...ETCD_LOCAL_PORTS] : []),
  ];
  const isForeign = ({ owner }: Listener): boolean => !!owner?.unit && !owner.unit.startsWith('k3s');
  const taken = [
    ...listenersOn(ports, 'tcp', facts),
    ...listenersOn(
      settings.wireguard ? familiesOf(settings.podCidr).map((family) => WIREGUARD_PORTS[family]) : [VXLAN_PORT],
      'udp',
      facts,
    ),
  ].filter((listener) => !present || isForeign(listener));
  if (taken.length === 0) return pass('port.cluster', "No other process uses k3s's ports.");
  return taken.map((listener) =>
    fail(
      `port.${listener.port}`,
      `k3s needs port ${listener.port}/${listener.protocol}, but it is in use by ${holder(listener)}.`,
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
      `${holder(listener)} serves port ${listener.port}. k3s's ingress takes over that port's traffic without any error.`,
      `${keep}. Otherwise: ${howToFree(listener)}.`,
    );
  });
};
