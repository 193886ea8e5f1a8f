// Which cluster is meant. Everything here is a pure function of the settings and of what was found.

import { usageError } from '../engine/errors.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { commandLine } from '../host/exec.ts';
import { type Overrides, parseSetting } from '../settings/resolve.ts';
import type { ClusterType, DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';

/** `aliases` are the names that an existing cluster has besides that of its context. */
export type ClusterRef = ClusterIdentity & { type: ClusterType; aliases?: string[] };

export const K3S: ClusterRef = { type: 'k3s', name: 'k3s' };
/** The context that the settings name, or else the kubeconfig's current one. */
export const FROM_KUBECONFIG: ClusterRef = { type: 'existing', name: '' };
export const DEFAULT_NAME = 'pipeops';
export const NAME_SETTINGS = { k3d: 'k3dClusterName', kind: 'kindClusterName', minikube: 'minikubeProfile' } as const;

/** The form that was given decides. Otherwise an agent on this host is meant, unless a cluster is named. */
export function selectsHostAgent({ agent, agentVia }: Overrides, settings: Settings, hasHostAgent: boolean): boolean {
  if (agent === false) return false;
  if (agentVia) return agentVia === 'docker' || agentVia === 'binary';
  return hasHostAgent && settings.clusterType === 'auto' && !settings.kubeconfig && !settings.context && !settings.name;
}

/** What --name picks a cluster by, the usual name first. */
export function namesOf({ type, name, context, aliases = [] }: ClusterRef): string[] {
  return [...aliases, type === 'existing' ? context : name].filter((each) => each !== undefined);
}

export function isAmong(name: string, names: (string | undefined)[]): boolean {
  return names.some((each) => each?.toLowerCase() === name.toLowerCase());
}

/** The cluster that the settings name, or else the only one of those that this host knows. */
export function selectCluster(settings: Settings, known: ClusterRef[]): ClusterRef | undefined {
  const { clusterType, kubeconfig, context, name } = settings;
  const isNamed = (cluster: ClusterRef): boolean =>
    !!name && [cluster.type, 'auto'].includes(clusterType) && isAmong(name, namesOf(cluster));
  const named = kubeconfig || context ? undefined : theOnly(known.filter(isNamed));
  if (named) return agreeingWithVariable(named, settings);
  if (clusterType === 'existing' || (clusterType === 'auto' && (kubeconfig || context))) return FROM_KUBECONFIG;
  if (clusterType !== 'auto') return selectOfType(clusterType, settings, known);
  // Only root can read the name of this host's k3s, so that is compared once it has been opened.
  if (name && known.some(({ type }) => type === 'k3s')) return K3S;
  if (name) {
    const [type, other] = new Set(known.flatMap(({ type }) => (type === 'existing' ? [] : type)));
    return type && !other ? selectOfType(type, settings, known) : undefined;
  }
  const [type, ...others] = new Set(known.map((cluster) => cluster.type));
  return type && type !== 'existing' && others.length === 0 ? selectOfType(type, settings, known) : theOnly(known);
}

/** The records of failed creates count only where they are named, or where nothing else could be meant. */
export function worthChoosing(settings: Settings, real: ClusterRef[], phantoms: ClusterRef[]): ClusterRef[] {
  const isOfType = ({ type }: ClusterRef): boolean => [type, 'auto'].includes(settings.clusterType);
  const isNamed = ({ type, name }: ClusterRef): boolean =>
    type !== 'k3s' && type !== 'existing' && (settings[NAME_SETTINGS[type]] === name || isAmong(name, [settings.name]));
  const named = phantoms.filter(isNamed);
  if (named.length > 0 || real.some(isOfType)) return [...real, ...named];
  // Of several, any will do: none has anything to lose.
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
  const fix = `Give only one of the two: \`unset ${variable}\`, or leave out --name.`;
  throw usageError('bad-setting', `--name is ${settings.name}, but ${variable} is ${other}.`, fix);
}

/** It never guesses between two. */
export function theOnly(clusters: ClusterRef[]): ClusterRef | undefined {
  if (clusters.length <= 1) return clusters[0];
  const choices = clusters.map(({ type, name, context = '', kubeconfig = [] }) => {
    if (type === 'existing') return contextWords(context, kubeconfig).toReversed().filter(Boolean).join(' with ');
    const isShared = clusters.filter((other) => isAmong(name, namesOf(other))).length > 1;
    return isShared ? `--name ${name} --cluster-type ${type}` : `--name ${name}`;
  });
  throw usageError(
    'ambiguous-cluster',
    `This host knows ${clusters.length} clusters.`,
    `Say which one: ${choices.join('; or ')}.`,
  );
}

/** What is left to go by when no cluster is named and none has a record. */
export interface Traces {
  /** Container clusters whose record is lost, by the names that Slipway gave their directories and contexts. */
  unrecorded: ClusterRef[];
  /** What the last uninstall was for, unless there has been an install since. */
  uninstalled?: ClusterIdentity;
  /** Root has a record and this user none, or the other way round under sudo. */
  isKnownToOtherAccount?: boolean;
  currentContext?: string;
}

/** Only a machine with no record at all falls back on the current context, as the PipeOps script does. */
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
  // A repeated uninstall may finish with its own cluster, and never moves on to another.
  const { type, name, uid, context } = uninstalled;
  if (type !== 'existing') return unrecorded.find((cluster) => cluster.type === type && cluster.name === name);
  return currentContext && context === currentContext ? { type, name, uid, context } : undefined;
}

/** An API server, as one kubeconfig reaches it. */
export interface ApiEndpoint {
  server: string;
  /** Every address of the server's name is this host's, and no proxy is in between. */
  isOnThisHost: boolean;
  /** The UID of kube-system, if the server answered. */
  uid?: string;
  ca?: string;
}

/**
 * Whether a context leads to a cluster that runs on this host. The address alone does not tell, since it may be a
 * tunnel's. Nor does the UID alone, which a restored copy shares.
 */
export function isSameCluster(context: ApiEndpoint, local: ApiEndpoint): boolean {
  const [there, here] = [URL.parse(context.server), URL.parse(local.server)];
  // minikube's server is at its node's own address, which is not one of this host's.
  const isSameAddress = local.isOnThisHost
    ? !!there && there.port === here?.port && context.isOnThisHost
    : context.server === local.server;
  return isSameAddress && (context.uid ? context.uid === local.uid : !!context.ca && context.ca === local.ca);
}

/** The variable, if one is needed, and the flags that name a context in the files in which it was found. */
function contextWords(context: string, files: string[]): [variable: string, flags: string] {
  const flags = commandLine(['--context', context, ...(files.length === 1 ? ['--kubeconfig', ...files] : [])]);
  return [files.length > 1 ? `KUBECONFIG=${commandLine([files.join(':')])}` : '', flags];
}

/** The command line that means this cluster. Where the host knows others, not even a default is left out. */
export function commandFor(cluster: ClusterIdentity, words: string[], isOneOfSeveral = false): string {
  const { type, name, context = '', kubeconfig = [] } = cluster;
  // The join commands are k3s's alone, and take no type.
  const namesType = type !== 'k3s' || (isOneOfSeveral && !words[0]?.startsWith('join-'));
  const hasName = type !== 'k3s' && (isOneOfSeveral || name !== DEFAULT_NAME);
  const [variable, flags] =
    type === 'existing'
      ? contextWords(context, kubeconfig)
      : ['', [namesType && `--cluster-type ${type}`, hasName && `--name ${name}`].filter(Boolean).join(' ')];
  // All that follows `kubectl` is kubectl's.
  const rest = words[0] === 'kubectl' ? [flags, commandLine(words)] : [commandLine(words), flags];
  return [variable, 'slipway', ...rest].filter(Boolean).join(' ');
}
