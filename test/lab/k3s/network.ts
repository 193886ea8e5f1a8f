// Flannel's work: cni0, masquerading, and a way to every other node's pods, by real VXLAN where the kernel has it.
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { run } from './children.ts';
import { save } from './files.ts';
import { log } from './log.ts';

const PUBLIC_IP = 'flannel.alpha.coreos.com/public-ip';
const BACKEND = 'flannel.alpha.coreos.com/backend-type';
const base = (cidr) => cidr.split('/')[0];
const macOf = (cidr) =>
  [
    '02',
    '42',
    ...base(cidr)
      .split('.')
      .map((part) => Number(part).toString(16).padStart(2, '0')),
  ].join(':');
const command = (line) => run(line.split(' ')[0], line.split(' ').slice(1));

function succeeds(line) {
  try {
    command(line);
    return true;
  } catch {
    return false;
  }
}

function setUpRules(pods) {
  for (const setting of ['ipv4/ip_forward', 'bridge/bridge-nf-call-iptables']) {
    if (existsSync(`/proc/sys/net/${setting}`)) writeFileSync(`/proc/sys/net/${setting}`, '1');
  }
  const chains = [
    ['nat', 'POSTROUTING', 'FLANNEL-POSTRTG', [`-s ${pods} ! -d ${pods} -j MASQUERADE`]],
    ['filter', 'FORWARD', 'FLANNEL-FWD', [`-s ${pods} -j ACCEPT`, `-d ${pods} -j ACCEPT`]],
  ];
  for (const [table, parent, chain, rules] of chains) {
    const lines = [`*${table}`, `:${chain} - [0:0]`, ...rules.map((rule) => `-A ${chain} ${rule}`)];
    if (!succeeds(`iptables -w -t ${table} -C ${parent} -j ${chain}`)) lines.push(`-A ${parent} -j ${chain}`);
    run('iptables-restore', ['-w', '--noflush'], `${lines.join('\n')}\nCOMMIT\n`);
  }
}

function setUpTunnel(node, subnet) {
  succeeds('ip link delete flannel.1');
  const vxlan = `type vxlan id 1 local ${node.deviceAddress} dev ${node.device} dstport 8472 nolearning`;
  if (!succeeds(`ip link add flannel.1 address ${macOf(subnet)} ${vxlan}`)) return false;
  command(`ip addr add ${base(subnet)}/32 dev flannel.1`);
  command('ip link set flannel.1 up');
  return true;
}

function writeCniConfig(config, pods, subnet) {
  const ipam = { type: 'host-local', subnet, routes: [{ dst: pods }] };
  const plugins = [
    { type: 'bridge', bridge: 'cni0', isDefaultGateway: true, forceAddress: true, hairpinMode: true, mtu: 1450, ipam },
    { type: 'portmap', capabilities: { portMappings: true } },
  ];
  save('/run/flannel/subnet.env', `FLANNEL_NETWORK=${pods}\nFLANNEL_SUBNET=${subnet}\nFLANNEL_MTU=1450\n`, 0o644);
  save(
    join(config.data, 'agent/etc/cni/net.d/10-flannel.conflist'),
    JSON.stringify({ name: 'cbr0', cniVersion: '1.0.0', plugins }),
  );
}

export function podNetwork(config, { FlannelBackend, ClusterIPRange }, node) {
  const routes = new Map();
  let ownSubnet = '';
  let tunnelled = false;

  function route(subnet, address) {
    if (!tunnelled) return succeeds(`ip route replace ${subnet} via ${address}`);
    command(`ip neigh replace ${base(subnet)} lladdr ${macOf(subnet)} dev flannel.1 nud permanent`);
    command(`bridge fdb replace ${macOf(subnet)} dev flannel.1 dst ${address}`);
    command(`ip route replace ${subnet} via ${base(subnet)} dev flannel.1 onlink`);
  }

  /** Returns the annotations by which other nodes find this one. */
  function sync(self, nodes) {
    if (FlannelBackend === 'none') return {};
    if (ownSubnet !== self.spec.podCIDR) {
      setUpRules(ClusterIPRange);
      tunnelled = FlannelBackend === 'vxlan' && setUpTunnel(node, self.spec.podCIDR);
      writeCniConfig(config, ClusterIPRange, self.spec.podCIDR);
      ownSubnet = self.spec.podCIDR;
      routes.clear();
      log.info('Running flannel backend.');
    }
    const peers = nodes.filter((peer) => peer !== self && peer.spec.podCIDR && peer.metadata.annotations?.[PUBLIC_IP]);
    const wanted = new Map(peers.map(({ spec, metadata }) => [spec.podCIDR, metadata.annotations[PUBLIC_IP]]));
    for (const subnet of routes.keys()) {
      if (!wanted.has(subnet) && routes.delete(subnet)) succeeds(`ip route delete ${subnet}`);
    }
    for (const [subnet, address] of wanted) {
      if (routes.get(subnet) !== address) route(subnet, address);
      routes.set(subnet, address);
    }
    return { [PUBLIC_IP]: node.deviceAddress, [BACKEND]: FlannelBackend.replace('-native', '') };
  }
  return { sync };
}
