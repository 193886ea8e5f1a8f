import { existsSync } from 'node:fs';
import ipaddr from 'ipaddr.js';
import { mirrorEndpoint } from '../../download/registry.ts';
import { readCaFile } from '../../download/trust.ts';
import { mergeConfig } from '../../engine/values.ts';
import { yamlText } from '../../engine/yaml.ts';
import { addressEntry } from '../../host/facts/addresses.ts';
import type { Contents } from '../../host/files.ts';
import { volumeFolder } from '../../host/paths.ts';
import type { Settings } from '../../settings/table.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import type { LocalCluster } from '../distro.ts';
import { agentBringsTraefik } from './bundled-traefik.ts';
import { CONFIG_FOLDER, DROP_IN, REGISTRIES, REGISTRY_CA, type Role } from './layout.ts';

export type K3sConfig = Record<string, unknown>;

/** What makes this node differ from a lone server on a plain host. */
export interface NodeSpec {
  role: Role;
  /** Options for this host's quirks and for joining, laid over Slipway's own. */
  config?: K3sConfig;
  /** More files that k3s reads, by path. All are private. */
  files?: Record<string, string>;
  /** For k3s's install script. */
  installEnv?: Record<string, string>;
}

const HEADER =
  '# Written by Slipway, which replaces it. Put your own options in another file, or use --distro-config.\n';

/** Every file through which Slipway configures k3s. */
export function configFiles(site: LocalCluster, node: NodeSpec): Contents {
  const { caFile, distroConfig } = site.settings;
  const registries = registriesOf(site.settings);
  const layers = [
    node.config ?? {},
    // k3s takes a bare `yes` for true, but not the quoted one that it would be written back as.
    distroConfig ? readYamlMap(distroConfig, 'k3s configuration', { asText: true, switches: true }).data : {},
  ];
  const own = {
    ...nodeOptions(site),
    ...(node.role === 'server' && serverOptions(site)),
    'private-registry': registries && REGISTRIES,
  };
  return {
    ...node.files,
    [REGISTRY_CA]: caFile && readCaFile(caFile),
    [REGISTRIES]: registries && HEADER + yamlText(registries),
    [DROP_IN]: dropInText(layers.reduce(addOptions, addOptions({}, own))),
  };
}

export function dropInText(config: K3sConfig): string {
  return HEADER + yamlText(config);
}

function nodeOptions({ settings, facts }: LocalCluster): K3sConfig {
  return {
    'data-dir': settings.dataDir,
    'node-name': settings.nodeName,
    'node-ip': settings.nodeIp,
    'node-label': settings.nodeLabel,
    'node-taint': settings.nodeTaint,
    // The address alone does not move flannel off the default route's interface.
    'flannel-iface': settings.nodeIp && addressEntry(settings.nodeIp, facts)?.interface,
  };
}

function serverOptions({ settings, key }: LocalCluster): K3sConfig {
  return {
    'cluster-init': (settings.clusterInit && !settings.server) || undefined,
    'write-kubeconfig-mode': '0600',
    'tls-san': [...new Set([settings.publicAddress ?? [], settings.nodeIp ?? []].flat())],
    'cluster-cidr': settings.podCidr,
    'service-cidr': settings.serviceCidr,
    'cluster-dns': settings.serviceCidr && tenthAddress(settings.serviceCidr),
    'flannel-backend': settings.wireguard ? 'wireguard-native' : undefined,
    'default-local-storage-path': volumeFolder(key),
    disable: [
      settings.ingress === false || agentBringsTraefik(settings) ? 'traefik' : [],
      settings.metricsServer === false ? 'metrics-server' : [],
    ].flat(),
  };
}

/** Lists are written as `key+`, so that they add to those in the user's own files and to each other. */
function addOptions(config: K3sConfig, more: K3sConfig): K3sConfig {
  const sum = { ...config };
  for (const [key, value] of Object.entries(more)) {
    const listKey = `${key.replace(/\+$/, '')}+`;
    if (value === undefined) continue;
    if (!Array.isArray(value) && !(listKey in sum)) sum[key] = value;
    else if ([value].flat().length > 0) sum[listKey] = [...new Set([sum[listKey] ?? [], value].flat())];
  }
  return sum;
}

/** The user's own registries.yaml still counts, since k3s reads only one such file. */
function registriesOf({ registryMirror, caFile }: Settings): K3sConfig | undefined {
  if (!registryMirror && !caFile) return undefined;
  const theirs = `${CONFIG_FOLDER}/registries.yaml`;
  const trust = { tls: { ca_file: REGISTRY_CA } };
  const ours = {
    ...(registryMirror && { mirrors: { '*': { endpoint: [mirrorEndpoint(registryMirror)] } } }),
    // A CA file takes the place of the public roots, so with a mirror it is kept to the mirror.
    ...(caFile && { configs: { [registryMirror ? new URL(registryMirror).host : '*']: trust } }),
  };
  return existsSync(theirs) ? mergeConfig(ours, readYamlMap(theirs, 'registry configuration').data) : ours;
}

function tenthAddress(range: string): string {
  const [a, b, c] = ipaddr.IPv4.networkAddressFromCIDR(range).octets;
  return `${a}.${b}.${c}.10`;
}
