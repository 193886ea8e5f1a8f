// The cluster-wide settings that /v1-k3s/config serves, under k3s's own field names.
import { isIP } from 'node:net';
import { commaList } from './config.ts';

const BACKENDS = ['vxlan', 'host-gw', 'wireguard-native', 'none'];

export function nthAddress(cidr, offset) {
  const bytes = Buffer.from(cidr.split('/')[0].split('.').map(Number));
  bytes.writeUInt32BE(bytes.readUInt32BE() + offset);
  return bytes.join('.');
}

function range(flags, name, fallback) {
  const [cidr = fallback] = commaList(flags[name]);
  const [address, bits] = cidr.split('/');
  if (!isIP(address) || !(Number(bits) <= 32))
    throw new Error(`invalid ${name} ${cidr}: invalid CIDR address: ${cidr}`);
  return cidr;
}

/** What must match on all servers, by flag. */
export const CRITICAL = {
  'cluster-cidr': 'ClusterIPRange',
  'service-cidr': 'ServiceIPRange',
  'cluster-dns': 'ClusterDNS',
  'cluster-domain': 'ClusterDomain',
  'disable-servicelb': 'DisableServiceLB',
  'disable-cloud-controller': 'DisableCCM',
  'disable-helm-controller': 'DisableHelmController',
  'disable-network-policy': 'DisableNPC',
  'egress-selector-mode': 'EgressSelectorMode',
  'flannel-backend': 'FlannelBackend',
  'flannel-external-ip': 'FlannelExternalIP',
  'flannel-ipv6-masq': 'FlannelIPv6Masq',
  'secrets-encryption': 'EncryptSecrets',
  'embedded-registry': 'EmbeddedRegistry',
  'supervisor-metrics': 'SupervisorMetrics',
};

export function clusterSettings({ flags }) {
  const services = range(flags, 'service-cidr', '10.43.0.0/16');
  const backend = flags['flannel-backend'] ?? 'vxlan';
  if (!BACKENDS.includes(backend)) throw new Error(`Cannot configure unknown flannel backend '${backend}'`);
  const disabled = commaList(flags.disable);
  return {
    ...Object.fromEntries(Object.entries(CRITICAL).map(([flag, field]) => [field, Boolean(flags[flag])])),
    ClusterIPRange: range(flags, 'cluster-cidr', '10.42.0.0/16'),
    ServiceIPRange: services,
    ClusterDNS: commaList(flags['cluster-dns'])[0] ?? nthAddress(services, 10),
    ClusterDomain: flags['cluster-domain'] ?? 'cluster.local',
    DisableServiceLB: disabled.includes('servicelb'),
    DisableKubeProxy: Boolean(flags['disable-kube-proxy']),
    Disables: Object.fromEntries(disabled.map((name) => [name, true])),
    EgressSelectorMode: flags['egress-selector-mode'] ?? 'agent',
    FlannelBackend: backend,
    HTTPSPort: Number(flags['https-listen-port'] ?? 6443),
  };
}

/** Go writes a range as an address and a mask in base64. */
export function toWire(settings) {
  const network = (cidr) => {
    const [IP, bits] = cidr.split('/');
    const mask = Buffer.alloc(4);
    mask.writeUInt32BE(2 ** 32 - 2 ** (32 - bits));
    return { IP, Mask: mask.toString('base64') };
  };
  const [pods, services] = [network(settings.ClusterIPRange), network(settings.ServiceIPRange)];
  return {
    ...settings,
    ClusterIPRange: pods,
    ClusterIPRanges: [pods],
    ServiceIPRange: services,
    ServiceIPRanges: [services],
  };
}

export function fromWire(wire) {
  const cidr = ({ IP, Mask }) => `${IP}/${Math.clz32(~Buffer.from(Mask, 'base64').readUInt32BE())}`;
  return { ...wire, ClusterIPRange: cidr(wire.ClusterIPRange), ServiceIPRange: cidr(wire.ServiceIPRange) };
}
