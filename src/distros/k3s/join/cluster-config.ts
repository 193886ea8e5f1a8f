import { withoutUnset } from '../../../engine/values.ts';
import type { Overrides } from '../../../settings/resolve.ts';
import type { K3sConfig } from '../config.ts';

/** As Go writes a network: the mask's bytes are in base64. */
interface Range {
  IP: string;
  Mask: string;
}

/** What a server says of its cluster at /v1-k3s/config. */
export interface ClusterConfig {
  ClusterIPRanges?: Range[];
  ServiceIPRanges?: Range[];
  ClusterDNSs?: string[];
  Disables?: Record<string, boolean>;
  [field: string]: unknown;
}

/** The fields that must be the same on every server, by k3s's flag. */
const SHARED_FIELDS = {
  'cluster-domain': 'ClusterDomain',
  'disable-cloud-controller': 'DisableCCM',
  'disable-helm-controller': 'DisableHelmController',
  'disable-kube-proxy': 'DisableKubeProxy',
  'disable-network-policy': 'DisableNPC',
  'egress-selector-mode': 'EgressSelectorMode',
  'embedded-registry': 'EmbeddedRegistry',
  'flannel-backend': 'FlannelBackend',
  'flannel-external-ip': 'FlannelExternalIP',
  'flannel-ipv6-masq': 'FlannelIPv6Masq',
  'secrets-encryption': 'EncryptSecrets',
  'supervisor-metrics': 'SupervisorMetrics',
};

/** The settings that the cluster has already decided for every node. */
export function settingsOfCluster(config: ClusterConfig): Overrides {
  const ipv4 = (ranges: Range[] | undefined): string | undefined => cidrsOf(ranges).find((cidr) => !cidr.includes(':'));
  return withoutUnset({
    podCidr: ipv4(config.ClusterIPRanges),
    serviceCidr: ipv4(config.ServiceIPRanges),
    wireguard: config.FlannelBackend === 'wireguard-native',
    ingress: config.Disables?.traefik ? false : undefined,
    metricsServer: config.Disables?.['metrics-server'] ? false : undefined,
  });
}

/** The options without which k3s refuses a further server, or that server would undo what the others set. */
export function sharedServerOptions(config: ClusterConfig): K3sConfig {
  const disabled = Object.keys(config.Disables ?? {}).filter((name) => config.Disables?.[name]);
  const options = {
    ...Object.fromEntries(Object.entries(SHARED_FIELDS).map(([flag, field]) => [flag, config[field]])),
    'cluster-cidr': cidrsOf(config.ClusterIPRanges).join(),
    'service-cidr': cidrsOf(config.ServiceIPRanges).join(),
    'cluster-dns': config.ClusterDNSs?.join() ?? config.ClusterDNS,
    // k3s lists `ccm` by itself when the cloud controller is off.
    'disable+': disabled.some((name) => name !== 'ccm') && disabled.filter((name) => name !== 'ccm'),
  };
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value));
}

function cidrsOf(ranges: Range[] | undefined): string[] {
  const ones = (mask: string): number =>
    Buffer.from(mask, 'base64').reduce((sum, byte) => sum + byte.toString(2).replaceAll('0', '').length, 0);
  return (ranges ?? []).map(({ IP, Mask }) => `${IP}/${ones(Mask)}`);
}
