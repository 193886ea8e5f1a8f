// Decides which cluster a command is for. These are pure functions of the settings and of what was found.

import { usageError } from '../engine/errors.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { commandLine } from '../host/exec.ts';
import { type Overrides, parseSetting } from '../settings/resolve.ts';
import type { ClusterType, DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';

/** `aliases` are the names of an existing cluster in addition to its context's name. */
export type ClusterRef = ClusterIdentity & { type: ClusterType; aliases?: string[] };

export const K3S: ClusterRef = { type: 'k3s', name: 'k3s' };
/** The context that the settings select, or else the kubeconfig's current context. */
export const FROM_KUBECONFIG: ClusterRef = { type: 'existing', name: '' };
export const DEFAULT_NAME = 'pipeops';
export const NAME_SETTINGS = { k3d: 'k3dClusterName', kind: 'kindClusterName', minikube: 'minikubeProfile' } as const;

/**
 * --agent-via decides if it is set. Otherwise an agent on this host is selected, unless the settings select a cluster.
 */
export function selectsHostAgent({ agent, agentVia }: Overrides, settings: Settings, hasHostAgent: boolean): boolean {
  if (agent === false) return false;
  if (agentVia) return agentVia === 'docker' || agentVia === 'binary';
  return hasHostAgent && settings.clusterType === 'auto' && !settings.kubeconfig && !settings.context && !settings.name;
}

/** Returns the names that --name can match, with the usual name first. */
export function namesOf({ type, name, context, aliases = [] }: ClusterRef): string[] {
  return [...aliases, type === 'existing' ? context : name].filter((each) => each !== undefined);
}

export function isAmong(name: string, names: (string | undefined)[]): boolean {
  return names.some((each) => each?.toLowerCase() === name.toLowerCase());
}

/** Returns the cluster that the settings select, or else the only cluster that this host knows. */
export function selectCluster(settings: Settings, known: ClusterRef[]): ClusterRef | undefined {
  const { clusterType, kubeconfig, context, name } = settings;
  const isNamed = (cluster: ClusterRef): boolean =>
    !!name && [cluster.type, 'auto'].includes(clusterType) && isAmong(name, namesOf(cluster));
  const named = kubeconfig || context ? undefined : theOnly(known.filter(isNamed));
  if (named) return agreeingWithVariable(named, settings);
  if (clusterType === 'existing' || (clusterType === 'auto' && (kubeconfig || context))) return FROM_KUBECONFIG;
  if (clusterType !== 'auto') return selectOfType(clusterType, settings, known);
  // Only root can read the name of this host's k3s, so the name is compared after the cluster has been opened.
  if (name && known.some(({ type }) => type === 'k3s')) return K3S;
  if (name) {
    const [type, other] = new Set(known.flatMap(({ type }) => (type === 'existing' ? [] : type)));
    return type && !other ? selectOfType(type, settings, known) : undefined;
  }
  const [type, ...others] = new Set(known.map((cluster) => cluster.type));
  return type && type !== 'existing' && others.length === 0 ? selectOfType(type, settings, known) : theOnly(known);
}

/** A cluster whose creation failed is a candidate only if it is selected by name, or if there is no other candidate. */
export function worthChoosing(settings: Settings, real: ClusterRef[], phantoms: ClusterRef[]): ClusterRef[] {
  const isOfType = ({ type }: ClusterRef): boolean => [type, 'auto'].includes(settings.clusterType);
  const isNamed = ({ type, name }: ClusterRef): boolean =>
    type !== 'k3s' && type !== 'existing' && (settings[NAME_SETTINGS[type]] === name || isAmong(name, [settings.name]));
  const named = phantoms.filter(isNamed);
  if (named.length > 0 || real.some(isOfType)) return [...real, ...named];
  // If several creations failed, any one of them can be chosen, because none has data to lose.
  return [...real, ...phantoms.filter(isOfType).slice(0, 1)];
}

export function selectOfType(type: DistroType, settings: Settings, known: ClusterRef[]): ClusterRef {
  if (type === 'k3s') return K3S;
  const key = NAME_SETTINGS[type];
  if (settings.name)
    return agreeingWithVariable({ type, name: parseSetting(key, settings.name, '--name') ?? '' }, settings);
  const name = settings[key];
  if (name) return { type, name };
  return theOnly(known.filter((cluster) => cluster.type === type)) ?? { type, name: DEFAULT_NAME };
}

const nameVariable = (type: string): string =>
  type === 'minikube' ? 'MINIKUBE_PROFILE' : `${type.toUpperCase()}_CLUSTER_NAME`;

function agreeingWithVariable(cluster: ClusterRef, settings: Settings): ClusterRef {
  const { type, name } = cluster;
  const other = type !== 'k3s' && type !== 'existing' && settings[NAME_SETTINGS[type]];
  if (!other || isAmong(name, [other])) return cluster;
  const variable = nameVariable(type);
  const fix = `Set only one of the two: run \`unset ${variable}\`, or remove --name.`;
  throw usageError('bad-setting', `--name is ${settings.name}, but ${variable} is ${other}.`, fix);
}

/** Throws if there are several clusters, because Slipway never guesses. */
function theOnly(clusters: ClusterRef[]): ClusterRef | undefined {
  if (clusters.length <= 1) return clusters[0];
  const choices = clusters.map(({ type, name, context = '', kubeconfig = [] }) => {
    if (type === 'existing') return contextWords(context, kubeconfig).toReversed().filter(Boolean).join(' with ');
    const isShared = clusters.filter((other) => isAmong(name, namesOf(other))).length > 1;
    return isShared ? `--name ${name} --cluster-type ${type}` : `--name ${name}`;
  });
  throw usageError(
    'ambiguous-cluster',
    `This host knows ${clusters.length} clusters.`,
    `Select one: ${choices.join('; or ')}.`,
  );
}

/** The remaining evidence of clusters, used when no cluster is selected and none has a receipt. */
export interface Traces {
  /** Container clusters whose receipt is lost, found by the names that Slipway gave their directories and contexts. */
  unrecorded: ClusterRef[];
  /** The cluster of the last uninstall, unless there has been an install since. */
  uninstalled?: ClusterIdentity;
  /** Root has a receipt and this user has none, or the reverse under sudo. */
  isKnownToOtherAccount?: boolean;
  currentContext?: string;
}

/** Only a machine without any receipt falls back to the current context, as the PipeOps script does. */
export function selectFromTraces(
  { uninstallCluster, name: given }: Settings,
  { unrecorded, uninstalled, isKnownToOtherAccount, currentContext }: Traces,
): ClusterRef | undefined {
  if (given) {
    const last = uninstalled && uninstalled.type in NAME_SETTINGS ? [uninstalled as ClusterRef] : [];
    const named = (clusters: ClusterRef[]) => theOnly(clusters.filter(({ name }) => isAmong(given, [name])));
    return named(unrecorded) ?? named(last);
  }
  const takesContext = currentContext && !uninstallCluster && !isKnownToOtherAccount;
  if (!uninstalled) return theOnly(unrecorded) ?? (takesContext ? FROM_KUBECONFIG : undefined);
  // A repeated uninstall may finish removing the same cluster, but never selects another one.
  const { type, name, uid, context } = uninstalled;
  if (type !== 'existing') return unrecorded.find((cluster) => cluster.type === type && cluster.name === name);
  return currentContext && context === currentContext ? { type, name, uid, context } : undefined;
}

/** An API server, as one kubeconfig reaches it. */
export interface ApiEndpoint {
  server: string;
  /** The server's name resolves only to addresses of this host, and no proxy is used. */
  isOnThisHost: boolean;
  /** The UID of kube-system, if the server responded. */
  uid?: string;
  ca?: string;
}

/**
 * Whether a context points to a cluster that runs on this host. The address alone is not proof, because it may be a
 * tunnel. The UID alone is not proof either, because a restored copy has the same UID.
 */
export function isSameCluster(context: ApiEndpoint, local: ApiEndpoint): boolean {
  const [there, here] = [URL.parse(context.server), URL.parse(local.server)];
  // minikube's server is at its node's own address, which is not one of this host's.
  const isSameAddress = local.isOnThisHost
    ? !!there && there.port === here?.port && context.isOnThisHost
    : context.server === local.server;
  return isSameAddress && (context.uid ? context.uid === local.uid : !!context.ca && context.ca === local.ca);
}

/** Returns the KUBECONFIG variable, if needed, and the flags that select a context in the files that contain it. */
function contextWords(context: string, files: string[]): [variable: string, flags: string] {
  const flags = commandLine(['--context', context, ...(files.length === 1 ? ['--kubeconfig', ...files] : [])]);
  return [files.length > 1 ? `KUBECONFIG=${commandLine([files.join(':')])}` : '', flags];
}

/** Builds a command line that selects this cluster. If the host knows other clusters, even defaults are spelled out. */
export function commandFor(cluster: ClusterIdentity, words: string[], isOneOfSeveral = false): string {
  const { type, name, context = '', kubeconfig = [] } = cluster;
  // The join commands exist only for k3s, and do not accept --cluster-type.
  const namesType = type !== 'k3s' || (isOneOfSeveral && !words[0]?.startsWith('join-'));
  const hasName = type !== 'k3s' && (isOneOfSeveral || name !== DEFAULT_NAME);
  const [variable, flags] =
    type === 'existing'
      ? contextWords(context, kubeconfig)
      : ['', [namesType && `--cluster-type ${type}`, hasName && `--name ${name}`].filter(Boolean).join(' ')];
  // Every argument after `kubectl` is passed to kubectl, so Slipway's flags must come first.
  const rest = words[0] === 'kubectl' ? [flags, commandLine(words)] : [commandLine(words), flags];
  return [variable, 'slipway', ...rest].filter(Boolean).join(' ');
}
