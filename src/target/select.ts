// Which cluster is meant. Everything here is a pure function of the settings and of what was found.

import { usageError } from '../engine/errors.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { commandLine } from '../host/exec.ts';
import type { Overrides } from '../settings/resolve.ts';
import type { ClusterType, DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';

export type ClusterRef = ClusterIdentity & { type: ClusterType };

export const K3S: ClusterRef = { type: 'k3s', name: 'k3s' };
/** The context that the settings name, or else the kubeconfig's current one. */
export const FROM_KUBECONFIG: ClusterRef = { type: 'existing', name: '' };
const DEFAULT_NAME = 'pipeops';
const NAME_SETTINGS = { k3d: 'k3dClusterName', kind: 'kindClusterName', minikube: 'minikubeProfile' } as const;

/** The form that was given decides. Otherwise an agent on this host is meant, unless a cluster is named. */
export function selectsHostAgent({ agent, agentVia }: Overrides, settings: Settings, hasHostAgent: boolean): boolean {
  if (agent === false) return false;
  if (agentVia) return agentVia === 'docker' || agentVia === 'binary';
  return hasHostAgent && settings.clusterType === 'auto' && !settings.kubeconfig && !settings.context;
}

/** The cluster that the settings name, or else the only one of those that this host knows. */
export function selectCluster(settings: Settings, known: ClusterRef[]): ClusterRef | undefined {
  const { clusterType, kubeconfig, context } = settings;
  if (clusterType === 'existing' || (clusterType === 'auto' && (kubeconfig || context))) return FROM_KUBECONFIG;
  if (clusterType !== 'auto') return selectOfType(clusterType, settings, known);
  const [type, ...others] = new Set(known.map((cluster) => cluster.type));
  return type && type !== 'existing' && others.length === 0 ? selectOfType(type, settings, known) : theOnly(known);
}

export function selectOfType(type: DistroType, settings: Settings, known: ClusterRef[]): ClusterRef {
  if (type === 'k3s') return K3S;
  const name = settings[NAME_SETTINGS[type]];
  if (name) return { type, name };
  return theOnly(known.filter((cluster) => cluster.type === type)) ?? { type, name: DEFAULT_NAME };
}

const nameVariable = (type: string): string =>
  type === 'minikube' ? 'MINIKUBE_PROFILE' : `${type.toUpperCase()}_CLUSTER_NAME`;

/** It never guesses between two. */
export function theOnly(clusters: ClusterRef[]): ClusterRef | undefined {
  if (clusters.length <= 1) return clusters[0];
  const choices = clusters.map(({ type, name, context }) => {
    if (type === 'existing') return `--context ${context}`;

    return type === 'k3s' ? '--cluster-type k3s' : `--cluster-type ${type} with ${nameVariable(type)}=${name}`;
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
  { uninstallCluster }: Settings,
  { unrecorded, uninstalled, isKnownToOtherAccount, currentContext }: Traces,
): ClusterRef | undefined {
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

/** The command line that means this cluster, whichever others this host knows. */
export function commandFor({ type, name, context }: ClusterIdentity, words: string[]): string {
  const which = type === 'k3s' ? [] : type === 'existing' ? ['--context', context ?? ''] : ['--cluster-type', type];
  const line = commandLine(['slipway', ...words, ...which]);
  return type === 'k3s' || type === 'existing' || name === DEFAULT_NAME
    ? line
    : `${nameVariable(type)}=${name} ${line}`;
}
