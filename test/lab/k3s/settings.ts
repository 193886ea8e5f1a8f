// The cluster-wide settings that /v1-k3s/config serves, under k3s's own field names.
import { isIP } from 'node:net';
import ipaddr from 'ipaddr.js';
import { commaList } from './config.ts';
import { familyOf } from './families.ts';

const BACKENDS = ['vxlan', 'host-gw', 'wireguard-native', 'none'];

export function nthAddress(cidr, offset) {
  const bytes = ipaddr.parseCIDR(cidr)[0].toByteArray();
  bytes[bytes.length - 1] += offset;
  return ipaddr.fromByteArray(bytes).toString();
}

/** Each list of ranges or addresses is kept joined by commas. */
function ranges(flags, name, fallback) {
  const cidrs = commaList(flags[name]).filter(Boolean);
  const invalid = cidrs.find((cidr) => !isIP(cidr.split('/')[0]) || !ipaddr.isValidCIDR(cidr));
  if (invalid) throw new Error(`invalid ${name} ${invalid}: invalid CIDR address: ${invalid}`);
  return cidrs.join() || fallback;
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
  'secrets-encryption-provider': 'EncryptProvider',
  'embedded-registry': 'EmbeddedRegistry',
  'supervisor-metrics': 'SupervisorMetrics',
};

export function clusterSettings({ flags }, node) {
  const isIpv6 = familyOf(node.ip) === 6;
  const services = ranges(flags, 'service-cidr', isIpv6 ? 'fd00:43::/112' : '10.43.0.0/16');
  const usualDns = services.split(',').map((range) => nthAddress(range, 10));
  const backend = flags['flannel-backend'] ?? 'vxlan';
  if (!BACKENDS.includes(backend)) throw new Error(`Cannot configure unknown flannel backend '${backend}'`);
  const disabled = commaList(flags.disable);
  return {
    ...Object.fromEntries(Object.entries(CRITICAL).map(([flag, field]) => [field, Boolean(flags[flag])])),
    ClusterIPRange: ranges(flags, 'cluster-cidr', isIpv6 ? 'fd00:42::/56' : '10.42.0.0/16'),
    ServiceIPRange: services,
    ClusterDNS: commaList(flags['cluster-dns']).join() || usualDns.join(),
    ClusterDomain: flags['cluster-domain'] ?? 'cluster.local',
    DisableServiceLB: disabled.includes('servicelb'),
    DisableKubeProxy: Boolean(flags['disable-kube-proxy']),
    Disables: Object.fromEntries(disabled.map((name) => [name, true])),
    EgressSelectorMode: flags['egress-selector-mode'] ?? 'agent',
    EncryptProvider: flags['secrets-encryption-provider'] ?? 'aescbc',
    FlannelBackend: backend,
    HTTPSPort: Number(flags['https-listen-port'] ?? 6443),
    PrivateIP: flags['node-ip'] ? node.ip : '',
  };
}

/** Go writes a range as an address and a mask in base64. */
export function toWire(settings) {
  const network = (cidr) => {
    const [address, bits] = ipaddr.parseCIDR(cidr);
    const mask = ipaddr[`IPv${familyOf(cidr)}`].subnetMaskFromPrefixLength(bits).toByteArray();
    return { IP: address.toString(), Mask: Buffer.from(mask).toString('base64') };
  };
  const [pods, services] = [settings.ClusterIPRange, settings.ServiceIPRange].map((all) => all.split(',').map(network));
  const dns = settings.ClusterDNS.split(',');
  return {
    ...settings,
    ClusterIPRange: pods[0],
    ClusterIPRanges: pods,
    ServiceIPRange: services[0],
    ServiceIPRanges: services,
    ClusterDNS: dns[0],
    ClusterDNSs: dns,
  };
}

export function fromWire(wire) {
  const cidr = ({ IP, Mask }) =>
    `${IP}/${ipaddr.fromByteArray([...Buffer.from(Mask, 'base64')]).prefixLengthFromSubnetMask()}`;
  return {
    ...wire,
    ClusterIPRange: wire.ClusterIPRanges.map(cidr).join(),
    ServiceIPRange: wire.ServiceIPRanges.map(cidr).join(),
    ClusterDNS: wire.ClusterDNSs.join(),
  };
}
