import { existsSync } from 'node:fs';
import ipaddr from 'ipaddr.js';
import { mirrorEndpoint } from '../../download/registry.ts';
import { readCaFile } from '../../download/trust.ts';
import { withTimeout } from '../../engine/async.ts';
import { log } from '../../engine/log.ts';
import { mergeConfig } from '../../engine/values.ts';
import { yamlText } from '../../engine/yaml.ts';
import { addressEntry, podResolverFile } from '../../host/facts/addresses.ts';
import { RESOLVER_FILES } from '../../host/facts/network.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import type { Contents } from '../../host/files.ts';
import { volumeFolder } from '../../host/paths.ts';
import { Kube } from '../../kube/client.ts';
import { CRDS, type KubeObject } from '../../kube/objects.ts';
import { isFirstServer } from '../../preflight/check.ts';
import { hasFaultyIptables, lacksModule, refusesCgroupV1 } from '../../preflight/checks/kernel.ts';
import { hasNoK3sPolicyPackage } from '../../preflight/checks/platform.ts';
import { otherSnapshotter } from '../../preflight/checks/resources.ts';
import type { Settings } from '../../settings/table.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import type { LocalCluster } from '../distro.ts';
import { optionsInForce } from './in-force.ts';
import {
  ADMIN_KUBECONFIG,
  CONFIG_FOLDER,
  DROP_IN,
  installedRole,
  REGISTRIES,
  REGISTRY_CA,
  type Role,
} from './layout.ts';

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

/** What this host needs in k3s's configuration, and in the environment of its install script. */
export function k3sQuirks(facts: HostFacts, settings: Settings, role: Role): Pick<NodeSpec, 'config' | 'installEnv'> {
  const kubeletArgs = [
    facts.container?.unprivileged && 'feature-gates=KubeletInUserNamespace=true',
    // Reached only when the user has waived the check of the cgroup version.
    facts.cgroupVersion === 1 && refusesCgroupV1(settings.kubernetesVersion) && 'fail-cgroupv1=false',
  ].filter(Boolean);
  const resolverFile = podResolverFile(facts);
  const config = {
    'kubelet-arg': kubeletArgs.length > 0 && kubeletArgs,
    // The size of the connection table is the host kernel's, and kube-proxy exits if it cannot set it.
    'kube-proxy-arg': facts.container && ['conntrack-max-per-core=0'],
    'flannel-backend':
      isFirstServer({ role, settings }) && !settings.wireguard && lacksModule('vxlan', facts) && 'host-gw',
    snapshotter: otherSnapshotter(facts),
    'prefer-bundled-bin': hasFaultyIptables(facts),
    selinux: facts.selinux?.mode === 'enforcing' && !hasNoK3sPolicyPackage(facts),
    // k3s finds the first two by itself.
    'resolv-conf': RESOLVER_FILES.slice(2).find((file) => file === resolverFile),
  };
  return {
    config: Object.fromEntries(Object.entries(config).filter(([, value]) => value)),
    installEnv: selinuxEnvironment(facts),
  };
}

function selinuxEnvironment(facts: HostFacts): Record<string, string> {
  const withoutPolicy = { INSTALL_K3S_SKIP_SELINUX_RPM: 'true', INSTALL_K3S_SELINUX_WARN: 'true' };
  if (hasNoK3sPolicyPackage(facts)) return withoutPolicy;
  if (facts.selinux?.hasK3sPolicy) return { INSTALL_K3S_SKIP_SELINUX_RPM: 'true' };
  if (facts.selinux) return facts.selinux.mode === 'enforcing' ? {} : { INSTALL_K3S_SELINUX_WARN: 'true' };
  return withoutPolicy;
}

const ANSWER_WITHIN_MS = 20_000;

/** The agent's auto-install replaces k3s's Traefik with its own, and k3s would put it back at each upgrade. */
export function agentBringsTraefik({ agent, autoInstall }: Settings): boolean {
  return agent && autoInstall;
}

/** Why a k3s that is there already must keep its Traefik all the same: disabling it also deletes its CRDs. */
export async function whyTraefikStays(
  { settings, receipt }: LocalCluster,
  signal: AbortSignal,
): Promise<string | undefined> {
  if (!agentBringsTraefik(settings) || installedRole() !== 'server') return undefined;
  const disabled = (await optionsInForce()).get('disable')?.flatMap((names) => names.split(','));
  if (disabled?.includes('traefik')) return undefined;
  try {
    const kube = (await Kube.connect({ files: [ADMIN_KUBECONFIG] })).until(withTimeout(ANSWER_WITHIN_MS, signal));
    const crds = (await kube.list(CRDS)).filter(
      ({ metadata }) => metadata.annotations?.['meta.helm.sh/release-name'] === 'traefik-crd',
    );
    if (crds.length > 0 && receipt.settings.autoInstall)
      return "the agent's Traefik uses its CRDs, which would go with it";
    for (const { spec } of crds) {
      const version = spec.versions.find(({ served }) => served)?.name;
      const [object] = await kube.list<KubeObject>({ apiVersion: `${spec.group}/${version}`, kind: spec.names.kind });
      if (object) return `its CRDs would go with it, and so would the ${spec.names.kind} ${object.metadata.name}`;
    }
    return undefined;
  } catch (error) {
    signal.throwIfAborted();
    log(`Traefik's CRDs could not be read: ${error}`);
    return 'the cluster cannot be asked whether its CRDs, which would go with it, are in use';
  }
}
