// Imitates flannel for each IP family: cni0, masquerading, and routes to the pods of every other node. It uses real
// VXLAN if the kernel supports it.
import { createSocket } from 'node:dgram';
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { run } from './children.ts';
import { familyOf, inFamily } from './families.ts';
import { save } from './files.ts';
import { interfaceAddress } from './host.ts';
import { log } from './log.ts';
import { sha256 } from './pki.ts';

const FLANNEL = 'flannel.alpha.coreos.com';
const FAMILIES = {
  4: {
    publicIp: `${FLANNEL}/public-ip`,
    tables: 'iptables',
    sysctls: ['ipv4/ip_forward', 'bridge/bridge-nf-call-iptables'],
    vxlan: 'flannel.1',
    'wireguard-native': 'flannel-wg',
    wireguardPort: 51820,
  },
  6: {
    publicIp: `${FLANNEL}/public-ipv6`,
    tables: 'ip6tables',
    sysctls: ['ipv6/conf/all/forwarding', 'ipv6/conf/default/forwarding', 'bridge/bridge-nf-call-ip6tables'],
    vxlan: 'flannel-v6.1',
    'wireguard-native': 'flannel-wg-v6',
    wireguardPort: 51821,
  },
};
const KEEPALIVE_MS = 25_000;
const base = (cidr) => cidr.split('/')[0];
const macOf = (cidr) => `02:${sha256(cidr).match(/../g).slice(0, 5).join(':')}`;
const command = (line) => run(line.split(' ')[0], line.split(' ').slice(1));

function succeeds(line) {
  try {
    command(line);
    return true;
  } catch {
    return false;
  }
}

function setUpRules(pods, masquerades) {
  const { tables, sysctls } = FAMILIES[familyOf(pods)];
  for (const setting of sysctls) {
    if (existsSync(`/proc/sys/net/${setting}`)) writeFileSync(`/proc/sys/net/${setting}`, '1');
  }
  const chains = [
    ['nat', 'POSTROUTING', 'FLANNEL-POSTRTG', masquerades ? [`-s ${pods} ! -d ${pods} -j MASQUERADE`] : []],
    ['filter', 'FORWARD', 'FLANNEL-FWD', [`-s ${pods} -j ACCEPT`, `-d ${pods} -j ACCEPT`]],
  ];
  for (const [table, parent, chain, rules] of chains) {
    const lines = [`*${table}`, `:${chain} - [0:0]`, ...rules.map((rule) => `-A ${chain} ${rule}`)];
    if (!succeeds(`${tables} -w -t ${table} -C ${parent} -j ${chain}`)) lines.push(`-A ${parent} -j ${chain}`);
    run(`${tables}-restore`, ['-w', '--noflush'], `${lines.join('\n')}\nCOMMIT\n`);
  }
}

function writeCniConfig(config, pods, subnets) {
  const ranges = subnets.map((subnet) => [{ subnet }]);
  const ipam = { type: 'host-local', ranges, routes: pods.map((dst) => ({ dst })) };
  const plugins = [
    { type: 'bridge', bridge: 'cni0', isDefaultGateway: true, forceAddress: true, hairpinMode: true, mtu: 1430, ipam },
    { type: 'portmap', capabilities: { portMappings: true } },
  ];
  const lines = pods.map((range, index) => {
    const prefix = familyOf(range) === 6 ? 'FLANNEL_IPV6' : 'FLANNEL';
    return `${prefix}_NETWORK=${range}\n${prefix}_SUBNET=${subnets[index]}\n`;
  });
  save('/run/flannel/subnet.env', `${lines.join('')}FLANNEL_MTU=1430\n`, 0o644);
  save(
    join(config.data, 'agent/etc/cni/net.d/10-flannel.conflist'),
    JSON.stringify({ name: 'cbr0', cniVersion: '1.0.0', plugins }),
  );
}

/**
 * VXLAN imitates WireGuard, with the behaviour that lets WireGuard cross NAT: it sends from the port on which it
 * listens, replies to the address that a peer last sent from, and sends a packet every 25 s.
 */
function familyNetwork(pods, { FlannelBackend, FlannelIPv6Masq, FlannelExternalIP }, node) {
  const family = familyOf(pods);
  const { publicIp, wireguardPort: port, [FlannelBackend]: link } = FAMILIES[family];
  const roams = FlannelBackend === 'wireguard-native';
  const local = interfaceAddress(node.device, family);
  if (!local) {
    throw new Error(
      `flannel exited: failed to find the interface: failed to find IPv${family} address for interface ${node.device}`,
    );
  }
  const routes = new Map();
  let tunnelled = false;

  const keepalives = roams && createSocket(`udp${family}`);
  const keepAlive = (subnet) => keepalives.send('', 9, base(subnet), () => {});
  if (roams) setInterval(() => [...routes.keys()].map(keepAlive), KEEPALIVE_MS);

  function setUp(subnet) {
    setUpRules(pods, family === 4 || FlannelIPv6Masq);
    routes.clear();
    if (!link) return;
    for (const old of ['vxlan', 'wireguard-native']) succeeds(`ip link delete ${FAMILIES[family][old]}`);
    const kind = roams
      ? `dstport ${port} srcport ${port} ${port + 1} learning ageing 0`
      : `dev ${node.device} dstport 8472 nolearning`;
    tunnelled = succeeds(`ip link add ${link} address ${macOf(subnet)} type vxlan id 1 local ${local} ${kind}`);
    if (!tunnelled) return;
    command(`ip addr add ${base(subnet)} dev ${link}${family === 6 ? ' nodad' : ''}`);
    command(`ip link set ${link} up`);
  }

  function route(subnet, address) {
    if (!tunnelled) return succeeds(`ip route replace ${subnet} via ${address}`);
    command(`ip neigh replace ${base(subnet)} lladdr ${macOf(subnet)} dev ${link} nud permanent`);
    command(`bridge fdb replace ${macOf(subnet)} dev ${link} dst ${address}${roams ? ' dynamic' : ''}`);
    command(`ip route replace ${subnet} via ${base(subnet)} dev ${link} onlink`);
    if (roams) keepAlive(subnet);
  }

  function reach(peers) {
    const wanted = new Map(
      peers
        .map(({ spec, metadata }) => [inFamily(spec.podCIDRs ?? [], family), metadata.annotations?.[publicIp]])
        .filter(([subnet, address]) => subnet && address),
    );
    for (const subnet of routes.keys()) {
      if (!wanted.has(subnet) && routes.delete(subnet)) succeeds(`ip route delete ${subnet}`);
    }
    for (const [subnet, address] of wanted) {
      if (routes.get(subnet) !== address) route(subnet, address);
      routes.set(subnet, address);
    }
  }

  const external = (FlannelExternalIP && inFamily(node.externalIps, family)) || undefined;
  return { setUp, reach, annotations: { [publicIp]: external ?? local, [`${publicIp}-overwrite`]: external } };
}

export function podNetwork(config, settings, node) {
  if (settings.FlannelBackend === 'none') return { sync: () => ({}) };
  const pods = settings.ClusterIPRange.split(',');
  const networks = pods.map((range) => familyNetwork(range, settings, node));
  let ownSubnets = '';

  /** Returns the annotations by which other nodes find this one. */
  function sync(self, nodes) {
    const subnets = self.spec.podCIDRs;
    if (ownSubnets !== subnets.join()) {
      for (const [index, network] of networks.entries()) network.setUp(subnets[index]);
      writeCniConfig(config, pods, subnets);
      ownSubnets = subnets.join();
      log.info('Running flannel backend.');
    }
    for (const network of networks) network.reach(nodes.filter((peer) => peer !== self));
    const backend = { [`${FLANNEL}/backend-type`]: settings.FlannelBackend.replace('-native', '') };
    return Object.assign(backend, ...networks.map(({ annotations }) => annotations));
  }
  return { sync };
}
