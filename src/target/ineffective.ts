// Finds the settings that cannot take effect on a target. Each one gets a warning, and is neither used nor saved.

import { isDeepStrictEqual } from 'node:util';
import { wantsMonitoring } from '../addons/plan.ts';
import { completeSettings, VERSION_SETTINGS } from '../distros/complete.ts';
import { isVersionOf } from '../download/versions.ts';
import { type Caller, withOverrides } from '../engine/caller.ts';
import { withoutUnset } from '../engine/values.ts';
import type { Capabilities } from '../kube/cluster.ts';
import { type Overrides, settingNamed } from '../settings/resolve.ts';
import { defaultOf, nameOf } from '../settings/setting.ts';
import { type ClusterType, DISTRO_TYPES, NODE_SETTINGS } from '../settings/table/cluster.ts';
import { keysOf, SETTINGS, type SettingKey, type Settings } from '../settings/table.ts';
import { commandOn, type Target, withSettings } from './target.ts';

export interface Occasion {
  /** `host` means an agent that runs without a cluster. */
  type: ClusterType | 'host';
  /** Whether the cluster already exists. */
  exists: boolean;
  capabilities: Capabilities;
  given: Overrides;
  previous: Overrides;
  settings: Settings;
  /** Only an upgrade changes k3s's version. */
  isUpgrade?: boolean;
}

interface EffectRule {
  keys: SettingKey[];
  /** If the rule applies, returns the warning's text that follows the setting's name. */
  says(occasion: Occasion, key: SettingKey): string | false | undefined;
  /** The value still has some effect, now or later, so it is kept. */
  stays?: true;
}

const CONTAINERS = ['k3d', 'kind', 'minikube'];
const PLACES = { existing: 'an existing cluster', host: 'an agent with no cluster' } as Record<string, string>;
const OF_THE_NODES: SettingKey[] = ['kubernetesVersion', 'podCidr', 'serviceCidr', 'distroConfig'];
const OF_K3S: SettingKey[] = [...keysOf(NODE_SETTINGS), 'clusterInit', 'nodeLabel', 'nodeTaint'];
const OF_KIND: SettingKey[] = ['kindWorkers'];
const OF_K3D: SettingKey[] = ['k3dServers', 'k3dAgents', 'k3dApiPort'];
const OF_MINIKUBE: SettingKey[] = ['minikubeDriver', 'minikubeCpus', 'minikubeMemory'];
const OF_MONITORING: SettingKey[] = ['monitoringPersistence', 'monitoringStorageClass', 'reportMonitoring'];

const onlyOn = (types: readonly string[], keys: SettingKey[]): EffectRule => ({
  keys,
  says: ({ type }) =>
    !types.includes(type) && `has no effect on ${PLACES[type] ?? type}. It is for ${types.join(', ')}.`,
});

const isForeign = ({ type, capabilities }: Occasion): boolean => type !== 'existing' && !capabilities.ours;
/** Whether the nodes were set up by someone else, or from another machine. */
const isOutOfReach = (occasion: Occasion): boolean => occasion.type === 'existing' || isForeign(occasion);
const differs = ({ given, previous }: Occasion, key: SettingKey): boolean =>
  !isDeepStrictEqual(given[key], previous[key]);

/**
 * Only the first rule that applies to a setting is used. The options that a container cluster cannot change after its
 * creation are not listed here, but in its receipt.
 */
export const RULES: EffectRule[] = [
  onlyOn(['k3s'], [...OF_K3S, 'autoRenew', 'server', 'joinToken', 'ttl', 'tokenDescription']),
  onlyOn(['kind'], [...OF_KIND, 'kindClusterName']),
  onlyOn(['k3d'], [...OF_K3D, 'k3dClusterName']),
  onlyOn(['minikube'], [...OF_MINIKUBE, 'minikubeProfile']),
  onlyOn(CONTAINERS, ['workers', 'nodeImage']),
  onlyOn(DISTRO_TYPES, OF_THE_NODES),
  // For a cluster on this host, an IP family that is not available fails a preflight check instead.
  { keys: ['ipFamily'], says: ({ type }) => type in PLACES && `has no effect on ${PLACES[type]}.` },
  {
    keys: [
      ...OF_MONITORING,
      'monitoringNamespace',
      'ingress',
      'metricsServer',
      'vpa',
      'certManager',
      'componentValues',
      'alertWebhook',
      'acmeEmail',
      'acmeServer',
    ],
    says: ({ type, given }, key) => type === 'host' && given[key] !== false && `has no effect on ${PLACES.host}.`,
  },
  {
    keys: ['kubernetesVersion'],
    says: ({ type, exists, isUpgrade, given, previous: { kubernetesVersion: installed } }) =>
      type === 'k3s' &&
      exists &&
      !isUpgrade &&
      installed &&
      !isVersionOf(installed, String(given.kubernetesVersion)) &&
      `has no effect: k3s ${installed} is installed, and an install does not change the version. To change it, run \`slipway upgrade --kubernetes-version ${given.kubernetesVersion}\`.`,
  },
  {
    keys: ['server'],
    says: (occasion) =>
      occasion.exists && differs(occasion, 'server') && 'has no effect: k3s on this host is already part of a cluster.',
  },
  {
    keys: ['clusterInit'],
    says: ({ exists, given, previous }) =>
      exists && previous.clusterInit && !given.clusterInit && 'has no effect: k3s cannot move its data out of etcd.',
  },
  {
    keys: ['publicAddress'],
    stays: true,
    says: (occasion) =>
      isForeign(occasion) &&
      "has no effect on the certificate of a k3s that was not created by Slipway, only on the join command. Add it to k3s's tls-san.",
  },
  {
    keys: [...OF_THE_NODES, ...OF_K3S, ...OF_KIND, ...OF_K3D, ...OF_MINIKUBE, 'workers', 'nodeImage'],
    says: (occasion, key) =>
      isForeign(occasion) &&
      // The options that k3s runs with are known, so only a different value gets a warning. The version has its own
      // rule.
      (occasion.type !== 'k3s' || (key !== 'kubernetesVersion' && differs(occasion, key))) &&
      'has no effect on a cluster that was not created by Slipway, which keeps its own options.',
  },
  {
    keys: ['registryMirror'],
    stays: true,
    says: (occasion) =>
      occasion.type !== 'host' &&
      isOutOfReach(occasion) &&
      "has no effect on the image pulls of this cluster's nodes, only on Slipway's own downloads.",
  },
  {
    keys: ['ingress', 'metricsServer'],
    stays: true,
    says: (occasion, key) =>
      isOutOfReach(occasion) &&
      occasion.capabilities[key as 'ingress' | 'metricsServer'] &&
      (isForeign(occasion) ? !occasion.given[key] : differs(occasion, key)) &&
      `has no effect${isForeign(occasion) ? '' : ' from this machine'}: the options of the cluster's server decide whether the bundled component runs.`,
  },
  {
    keys: ['kubernetesVersion'],
    says: ({ type, given, settings: { nodeImage } }) =>
      (type === 'kind' || type === 'k3d') &&
      nodeImage &&
      !nodeImage.includes(`:${given.kubernetesVersion?.replace(/\+.*/, '')}`) &&
      `has no effect, since the node image ${nodeImage} decides the version. Pass the image of that version, or do not set a node image.`,
  },
  {
    keys: ['nodeImage'],
    says: ({ type, settings: { minikubeDriver: driver = 'docker' } }) =>
      type === 'minikube' && driver !== 'docker' && driver !== 'podman' && `has no effect with the ${driver} driver.`,
  },
  {
    keys: ['kindWorkers', 'k3dAgents'],
    says: ({ given, settings: { workers } }, key) =>
      workers !== undefined &&
      workers !== given[key] &&
      `has no effect, since --workers is ${workers}. Pass --workers ${given[key]}.`,
  },
  {
    keys: ['agentPort'],
    says: ({ type, given }) =>
      (type !== 'host' || given.agentVia === 'docker') && 'has no effect without --agent-via binary.',
  },
  {
    keys: ['withPrerequisites', 'adopt'],
    says: ({ settings }) => settings.app.length === 0 && 'has no effect without --app.',
  },
  {
    keys: ['clusterName', 'agentImage', 'busyboxImage', 'agentRelease', 'logLevel', 'ingressSync', 'reportMonitoring'],
    stays: true,
    says: ({ settings }) => !settings.agent && 'has no effect until the cluster gets an agent, with --agent.',
  },
  {
    keys: ['agentRelease'],
    says: ({ type, settings }) =>
      type !== 'host' && settings.agentVia === 'manifest' && 'has no effect without --agent-via helm or binary.',
  },
  {
    keys: OF_MONITORING,
    stays: true,
    says: ({ settings, capabilities }) =>
      !wantsMonitoring(settings, capabilities) && 'has no effect until monitoring is on, with --monitoring.',
  },
];

/** Users export these variables in a shell for all their clusters, so they are not a request for this cluster. */
const EXPORTED: SettingKey[] = ['nodeImage', 'registryMirror', 'ingress', 'metricsServer'];

function isExported(key: SettingKey, value: unknown): boolean {
  const { variables = [], parser } = SETTINGS[key];
  const text = EXPORTED.includes(key) && process.env[variables[0] ?? '']?.trim();
  try {
    return !!text && parser(text) === value;
  } catch {
    return false;
  }
}

const idOf = (name: string): string => `setting.${name.toLowerCase().replaceAll('_', '-')}`;

function spell(key: SettingKey, value: unknown): string {
  const setting = SETTINGS[key];
  if (setting.flag === false) return setting.variables?.[0] ?? key;
  return `--${value === false ? 'no-' : ''}${nameOf(key, setting)}`;
}

/** Warns about each setting that a rule applies to, and returns the values to use instead. */
export function applyRules(occasion: Occasion, warn: Caller['warn']): Overrides {
  const { given, previous } = occasion;
  const inForce: Record<string, unknown> = {};
  for (const key of keysOf(SETTINGS)) {
    const [value, usual] = [given[key], defaultOf(SETTINGS[key])];
    const asksNothing = isDeepStrictEqual(value, usual) && isDeepStrictEqual(previous[key] ?? usual, usual);
    if (value === undefined || asksNothing || isExported(key, value)) continue;
    const rule = RULES.find(({ keys, says }) => keys.includes(key) && says(occasion, key));
    if (!rule) continue;
    warn(idOf(nameOf(key, SETTINGS[key])), `${spell(key, value)} ${rule.says(occasion, key)}`);
    // Slipway's first release saved values that had no effect, so a saved value that is the same is dropped too.
    if (!rule.stays) inForce[key] = (differs(occasion, key) ? previous[key] : undefined) ?? usual;
  }
  return inForce;
}

/** Returns the target with the settings that will really take effect. */
export async function withEffectiveSettings(
  { overrides, intent, signal, warn }: Caller,
  found: Target,
): Promise<Target> {
  const { cluster, local, previous, settings } = found;
  const ownVersion = local && VERSION_SETTINGS[local.distro.type];
  const kubernetesVersion = overrides.kubernetesVersion ?? (ownVersion && overrides[ownVersion]);
  const given = { ...overrides, kubernetesVersion };
  const [exists, isUpgrade] = [local?.state !== 'absent', intent === 'upgrade'];
  const { type, capabilities } = cluster;
  const inForce = applyRules({ type, exists, capabilities, given, previous, settings, isUpgrade }, warn);
  if (!local || !ownVersion) return withSettings(found, inForce);

  const fit = (values: Overrides): Target => {
    const fitted = { ...settings, ...values, ...('kubernetesVersion' in values && { [ownVersion]: undefined }) };
    return withSettings(found, completeSettings(local.distro.type, fitted, local.site.facts));
  };
  const target = fit(inForce);
  const made = exists && target.local && (await local.distro.compareWithMade?.(target.local.site, given, signal));
  if (!made) return target;

  const itself = `The ${type} cluster ${local.site.name}`;
  const remove = commandOn(local, 'uninstall', '--uninstall-cluster', '--keep-data');
  const anew = `To recreate it, run \`${remove}\`, then \`${commandOn(local, 'install')}\` with the new settings.`;
  for (const { name, was, stays } of made.fixed) {
    const key = settingNamed(name);
    if (key && key in inForce) continue;
    const isCount = key === 'workers' && local.distro.addWorker;
    const addWorker = isCount ? ` \`${commandOn(local, 'add-worker')}\` adds a worker.` : '';
    warn(
      idOf(key ? nameOf(key, SETTINGS[key]) : name),
      `${itself} exists already, so a change of ${name} has no effect on it.${addWorker} ${anew}`,
    );
    // Auto-install refuses to run with a component turned off.
    if (!key || stays || (settings.autoInstall && was === false)) continue;
    Object.assign(inForce, { [key]: previous[key] === settings[key] ? was : previous[key] });
  }
  if (made.lacksIngressPorts && settings.ingress !== false) {
    warn(
      'setting.ingress',
      `${itself} was created without ingress ports, so --ingress has no effect on localhost: Traefik is reachable only through \`kubectl port-forward\`. ${anew}`,
    );
  }
  return fit(inForce);
}

/** Drops the settings that have no effect on an agent that runs on this host without a cluster. */
export function withoutClusterSettings(caller: Caller): Caller {
  const { overrides: given, settings, warn } = caller;
  const capabilities = { ours: true, ingress: false, metricsServer: false, loadBalancer: false };
  const unused = applyRules({ type: 'host', exists: false, capabilities, given, previous: {}, settings }, warn);
  return withOverrides(caller, withoutUnset({ ...given, ...unused }));
}
