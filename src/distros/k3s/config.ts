import { existsSync, readFileSync } from 'node:fs';
import { resolve } from 'node:path';
import { mirrorEndpoint } from '../../download/registry.ts';
import { readCaFile } from '../../download/trust.ts';
import { withTimeout } from '../../engine/async.ts';
import { log } from '../../engine/log.ts';
import { isMap, mergeConfig, type Values, valueAt, withoutUnset } from '../../engine/values.ts';
import { yamlText } from '../../engine/yaml.ts';
import { podResolverFile } from '../../host/facts/addresses.ts';
import { RESOLVER_FILES } from '../../host/facts/network.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import type { Contents } from '../../host/files.ts';
import { volumeDirectory } from '../../host/paths.ts';
import { Kube } from '../../kube/client.ts';
import { CRDS, type KubeObject } from '../../kube/objects.ts';
import { isFirstServer } from '../../preflight/check.ts';
import { hasFaultyIptables, lacksModule, refusesCgroupV1 } from '../../preflight/checks/kernel.ts';
import { hasNoK3sPolicyPackage } from '../../preflight/checks/platform.ts';
import { otherSnapshotter } from '../../preflight/checks/resources.ts';
import type { Overrides } from '../../settings/resolve.ts';
import type { Settings } from '../../settings/table.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import type { LocalCluster } from '../distro.ts';
import {
  areSameOptions,
  type DropInChange,
  decideDropIn,
  FIXED_OPTIONS,
  type K3sConfig,
  type Wishes,
} from './drop-in.ts';
import {
  distroConfigLines,
  effectiveOptions,
  isDisabled,
  isOn,
  optionText,
  type SourcedOptions,
  sourcedOptions,
  usersOptions,
  withoutSlipway,
} from './in-force.ts';
import {
  ADMIN_KUBECONFIG,
  DROP_IN,
  installedRole,
  NODE_ID_FILE,
  REGISTRIES,
  REGISTRY_CA,
  type Role,
  USERS_REGISTRIES,
} from './layout.ts';
import { networkOptions } from './network-options.ts';
import { readSources } from './option-sources.ts';
import { decidedOptions } from './own-settings.ts';

/** How this node differs from a single server on an ordinary host. */
export interface NodeSpec {
  role: Role;
  /** Options for this host's quirks and for joining. They apply only if the user has not set them. */
  config?: K3sConfig;
  /** More files that k3s reads, by path. Only root may read them. */
  files?: Record<string, string>;
  /** Environment variables for k3s's install script. */
  installEnv?: Record<string, string>;
}

const HEADER =
  '# Written by Slipway, which replaces it. Put your own options in another file, or use --distro-config.\n';

/** Every file through which Slipway configures k3s. */
export function configFiles(site: LocalCluster, node: NodeSpec): Contents {
  return planConfig(site, node).files;
}

/** Returns the configuration files, and how they change k3s's options. */
export function planConfig(site: LocalCluster, node: NodeSpec): { files: Contents; change: DropInChange } {
  const { caFile, distroConfig, nodeName } = site.settings;
  const sources = readSources(node.role);
  const distroLines = distroConfigLines(distroConfig);
  const decided = usersOptions(sources, distroLines);
  const registries = registriesText(site.settings);
  const id = isOn(decided, 'with-node-id') ? (textOf(NODE_ID_FILE)?.trim() ?? nodeName?.slice(-8)) : undefined;
  const wishes = { ...wishesOf(site, node, decided), distroConfig: distroLines };
  if (registries) wishes.demanded['private-registry'] = REGISTRIES;
  // k3s appends the node ID to the name itself.
  if (id && nodeName?.endsWith(`-${id}`)) wishes.demanded['node-name'] = nodeName.slice(0, -id.length - 1);

  const optionsWith = (dropIn: string | undefined): SourcedOptions =>
    effectiveOptions(readSources(node.role, { ...node.files, [DROP_IN]: dropIn }));
  const [before, wanted] = [textOf(DROP_IN), dropInText(decideDropIn(wishes, sources, !!installedRole()))];
  const final = optionsWith(wanted);
  const files = {
    ...node.files,
    ...(id && !existsSync(NODE_ID_FILE) && { [NODE_ID_FILE]: `${id}\n` }),
    [REGISTRY_CA]: caFile && readCaFile(caFile),
    [REGISTRIES]: registries,
    // The existing text is kept if it has the same effect, because a rewrite would restart k3s.
    [DROP_IN]: before !== undefined && areSameOptions(optionsWith(before), final) ? before : wanted,
  };
  const [theirs, present] = [effectiveOptions(withoutSlipway(sources)), effectiveOptions(sources)];
  return { files, change: { wishes, decided, theirs, present, final } };
}

/** Returns undefined if this user cannot read the file. Such a user is only running a read-only command. */
function textOf(path: string): string | undefined {
  try {
    return readFileSync(path, 'utf8');
  } catch {
    return undefined;
  }
}

export function dropInText(config: K3sConfig): string {
  return HEADER + yamlText(config);
}

/** The options that come from a Slipway setting. All other options are only defaults. */
const DEMANDED = [
  ...Object.values(FIXED_OPTIONS),
  'node-ip',
  'node-external-ip',
  'node-label',
  'node-taint',
  'cluster-init',
  'disable',
];

function wishesOf(site: LocalCluster, node: NodeSpec, decided: SourcedOptions): Omit<Wishes, 'distroConfig'> {
  const { settings } = site;
  const isServer = node.role === 'server';
  const all = withoutUnset({
    ...nodeOptions(site),
    ...networkOptions(site, node.role),
    ...(isServer && serverOptions(site)),
    ...node.config,
  });
  // With its built-in VPN integration, k3s chooses the interface.
  if (decided.has('vpn-auth') || decided.has('vpn-auth-file')) delete all['flannel-iface'];
  // The other servers would reject this server if this option became different from theirs.
  if (installedRole() && !sourcedOptions().has('flannel-ipv6-masq')) delete all['flannel-ipv6-masq'];
  const demanded: K3sConfig = Object.fromEntries(Object.entries(all).filter(([name]) => DEMANDED.includes(name)));
  if (isServer && settings.publicAddress) demanded['tls-san'] = [settings.publicAddress];
  if (isServer && settings.wireguard !== (optionText(decided, 'flannel-backend') === 'wireguard-native'))
    demanded['flannel-backend'] = all['flannel-backend'] ?? 'vxlan';
  return { demanded, defaults: all };
}

function nodeOptions({ settings }: LocalCluster): K3sConfig {
  return {
    'data-dir': settings.dataDir,
    'node-name': settings.nodeName,
    'node-label': settings.nodeLabel,
    'node-taint': settings.nodeTaint,
  };
}

function serverOptions({ settings, key }: LocalCluster): K3sConfig {
  return {
    'cluster-init': (settings.clusterInit && !settings.server) || undefined,
    'write-kubeconfig-mode': '0600',
    'default-local-storage-path': volumeDirectory(key),
    disable: [
      settings.ingress === false || agentBringsTraefik(settings) ? 'traefik' : [],
      settings.metricsServer === false ? 'metrics-server' : [],
    ].flat(),
  };
}

/** The registry file that k3s would read without Slipway. */
export function usersRegistries(settings: Overrides): string {
  return resolve('/', optionText(decidedOptions(settings), 'private-registry') ?? USERS_REGISTRIES);
}

/** Merges the user's own registry file into Slipway's, because k3s reads only one such file. */
export function registriesText(settings: Settings): string | undefined {
  const { registryMirror, caFile } = settings;
  if (!registryMirror && !caFile) return undefined;
  const trust = { tls: { ca_file: REGISTRY_CA } };
  const ours = {
    ...(registryMirror && { mirrors: { '*': { endpoint: [mirrorEndpoint(registryMirror)] } } }),
    // A CA file replaces the public root CAs, so it is applied only to the mirror if there is one.
    ...(caFile && { configs: { [registryMirror ? new URL(registryMirror).host : '*']: trust } }),
  };
  return HEADER + yamlText(mergeConfig(ours, withoutBlanks(usersRegistryValues(settings), ours)));
}

export function usersRegistryValues(settings: Overrides): Values {
  const path = usersRegistries(settings);
  if (path === REGISTRIES || !existsSync(path)) return {};
  return readYamlMap(path, 'registry configuration', { asKubernetes: true, spelledBut: 'insecure_skip_verify' }).data;
}

/** Drops empty keys that would replace Slipway's values, such as the `"*":` for k3s's embedded registry. */
function withoutBlanks(given: Values, ours: unknown): Values {
  const entries = Object.entries(given).filter(([key, value]) => value !== null || !valueAt(ours, key));
  return Object.fromEntries(
    entries.map(([key, value]) => [key, isMap(value) ? withoutBlanks(value, valueAt(ours, key)) : value]),
  );
}

/** What this host needs in k3s's configuration, and in the environment of its install script. */
export function k3sQuirks(facts: HostFacts, settings: Settings, role: Role): Pick<NodeSpec, 'config' | 'installEnv'> {
  const kubeletArgs = [
    facts.container?.unprivileged && 'feature-gates=KubeletInUserNamespace=true',
    // This applies only when the user has skipped the check of the cgroup version.
    facts.cgroupVersion === 1 && refusesCgroupV1(settings.kubernetesVersion) && 'fail-cgroupv1=false',
  ].filter(Boolean);
  const resolverFile = podResolverFile(facts);
  // A cluster keeps host-gw if the vxlan module becomes available later, because the other nodes use that backend.
  const needsHostGw =
    lacksModule('vxlan', facts) || (!!facts.k3sRole && optionText(sourcedOptions(), 'flannel-backend') === 'host-gw');
  const config = {
    'kubelet-arg': kubeletArgs.length > 0 && kubeletArgs,
    // The conntrack table's size belongs to the host's kernel, and kube-proxy exits if it cannot set it.
    'kube-proxy-arg': facts.container && ['conntrack-max-per-core=0'],
    'flannel-backend': isFirstServer({ role, settings }) && !settings.wireguard && needsHostGw && 'host-gw',
    snapshotter: otherSnapshotter(facts),
    'prefer-bundled-bin': hasFaultyIptables(facts),
    selinux: facts.selinux?.mode === 'enforcing' && !hasNoK3sPolicyPackage(facts),
    // k3s finds the first two resolver files by itself.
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

/**
 * The agent's auto-install replaces k3s's Traefik with its own, and k3s would reinstall its Traefik at each upgrade.
 */
export function agentBringsTraefik({ agent, autoInstall }: Settings): boolean {
  return agent && autoInstall;
}

/** Returns why an installed k3s must still keep its Traefik, if it must. Disabling Traefik also deletes its CRDs. */
export async function whyTraefikStays(
  { settings, receipt }: LocalCluster,
  signal: AbortSignal,
): Promise<string | undefined> {
  if (!agentBringsTraefik(settings) || installedRole() !== 'server') return undefined;
  if (isDisabled(sourcedOptions(), 'traefik')) return undefined;
  try {
    const kube = (await Kube.connect({ files: [ADMIN_KUBECONFIG] })).until(withTimeout(ANSWER_WITHIN_MS, signal));
    const crds = (await kube.list(CRDS)).filter(
      ({ metadata }) => metadata.annotations?.['meta.helm.sh/release-name'] === 'traefik-crd',
    );
    if (crds.length > 0 && receipt.settings.autoInstall)
      return "the agent's Traefik uses its CRDs, which would be deleted with it";
    for (const { spec } of crds) {
      const version = spec.versions.find(({ served }) => served)?.name;
      const [object] = await kube.list<KubeObject>({ apiVersion: `${spec.group}/${version}`, kind: spec.names.kind });
      if (object) return `disabling it would delete its CRDs and the ${spec.names.kind} ${object.metadata.name}`;
    }
    return undefined;
  } catch (error) {
    signal.throwIfAborted();
    log(`Traefik's CRDs could not be read: ${error}`);
    return 'disabling it would delete its CRDs, and Slipway cannot check whether they are in use';
  }
}
