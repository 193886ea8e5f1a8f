// The settings that cannot take effect on a target. Each is named in a warning, and is neither used nor remembered.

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
  /** `host` is an agent with no cluster. */
  type: ClusterType | 'host';
  /** Whether the cluster is there already. */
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
  /** The end of the sentence that begins with the setting's name, if the rule holds. */
  says(occasion: Occasion, key: SettingKey): string | false | undefined;
  /** The value still does something, now or later, so it stays. */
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

/** The first rule that holds for a setting counts. What a container cluster fixed when it was made is in its record. */
export const RULES: EffectRule[] = [
  onlyOn(['k3s'], [...OF_K3S, 'autoRenew', 'server', 'joinToken', 'ttl', 'tokenDescription']),
  onlyOn(['kind'], [...OF_KIND, 'kindClusterName']),
  onlyOn(['k3d'], [...OF_K3D, 'k3dClusterName']),
  onlyOn(['minikube'], [...OF_MINIKUBE, 'minikubeProfile']),
  onlyOn(CONTAINERS, ['workers', 'nodeImage']),
  onlyOn(DISTRO_TYPES, OF_THE_NODES),
  // On a cluster of this host, a family that it cannot have fails a check.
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
      `has no effect: k3s ${installed} is installed, and stays. To change its version, run \`slipway upgrade --kubernetes-version ${given.kubernetesVersion}\`.`,
  },
  {
    keys: ['server'],
    says: (occasion) =>
      occasion.exists && differs(occasion, 'server') && 'has no effect: k3s on this host is in a cluster already.',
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
      "has no effect on the certificate of a k3s that was not made by Slipway, only on the join line. Add it to k3s's tls-san.",
  },
  {
    keys: [...OF_THE_NODES, ...OF_K3S, ...OF_KIND, ...OF_K3D, ...OF_MINIKUBE, 'workers', 'nodeImage'],
    says: (occasion, key) =>
      isForeign(occasion) &&
      // What k3s runs with is known, and its version has a rule of its own.
      (occasion.type !== 'k3s' || (key !== 'kubernetesVersion' && differs(occasion, key))) &&
      'has no effect on a cluster that was not made by Slipway, which keeps its own options.',
  },
  {
    keys: ['registryMirror'],
    stays: true,
    says: (occasion) =>
      occasion.type !== 'host' &&
      isOutOfReach(occasion) &&
      "has no effect on what this cluster's nodes pull, only on Slipway's own downloads.",
  },
  {
    keys: ['ingress', 'metricsServer'],
    stays: true,
    says: (occasion, key) =>
      isOutOfReach(occasion) &&
      occasion.capabilities[key as 'ingress' | 'metricsServer'] &&
      (isForeign(occasion) ? !occasion.given[key] : differs(occasion, key)) &&
      `has no effect${isForeign(occasion) ? '' : ' from this machine'}: the options of the cluster's server decide whether the bundled one runs.`,
  },
  {
    keys: ['kubernetesVersion'],
    says: ({ type, given, settings: { nodeImage } }) =>
      (type === 'kind' || type === 'k3d') &&
      nodeImage &&
      !nodeImage.includes(`:${given.kubernetesVersion?.replace(/\+.*/, '')}`) &&
      `has no effect, since the node image ${nodeImage} decides the version. Give the image of that version, or none.`,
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
      `has no effect, since --workers is ${workers}. Give --workers ${given[key]}.`,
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

/** One shell exports these for all its clusters, so they ask nothing of this one. */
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

/** Warns of each setting that a rule holds for, and returns the values that take their places. */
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
    // The first release remembered such values.
    if (!rule.stays) inForce[key] = (differs(occasion, key) ? previous[key] : undefined) ?? usual;
  }
  return inForce;
}

/** The target with the settings that will really be in force. */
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
  const anew = `To make it anew, run \`${remove}\`, then \`${commandOn(local, 'install')}\` with the new settings.`;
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
      `${itself} was made with no ports for ingress, so --ingress has no effect on localhost: Traefik is reached only by \`kubectl port-forward\`. ${anew}`,
    );
  }
  return fit(inForce);
}

/** The same for an agent on this host, which has no cluster. */
export function withoutClusterSettings(caller: Caller): Caller {
  const { overrides: given, settings, warn } = caller;
  const capabilities = { ours: true, ingress: false, metricsServer: false, loadBalancer: false };
  const unused = applyRules({ type: 'host', exists: false, capabilities, given, previous: {}, settings }, warn);
  return withOverrides(caller, withoutUnset({ ...given, ...unused }));
}
