import { hostname } from 'node:os';
import type { ClusterState, Distro, LocalCluster } from '../distros/distro.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { KeptSet } from '../kept-data/kept-store.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Overrides } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import { commandFor } from './select.ts';
import type { Transaction } from './transactions.ts';

/**
 * The cluster that a command works on, with everything that this host and the cluster store about it. It is immutable.
 */
export interface Target {
  readonly cluster: Cluster;
  /** The address of the API, for a cluster that is reached through a context. */
  readonly server?: string;
  /** This host's install record for the cluster. */
  readonly receipt: Receipt;
  /** The merged settings, in this order of precedence: overrides, live values, saved values, defaults. */
  readonly settings: Settings;
  /** Only the live and the saved values. */
  readonly previous: Overrides;
  /** This is always true for the type `existing`, because opening such a cluster fails if its API is unreachable. */
  readonly apiReachable: boolean;
  /** Why a cluster that is running could not be read. */
  readonly apiError?: SlipwayError;
  /** The transactions that earlier runs left open, and that do not block this command. */
  readonly transactions: Transaction[];
  /** Set for a cluster that runs, or will run, on this host. `kept` is data that is waiting to be reattached to it. */
  readonly local?: {
    distro: Distro;
    site: LocalCluster;
    state: ClusterState;
    kept?: KeptSet;
    isOneOfSeveral?: boolean;
  };
}

/** Returns the same target with settings that a command has computed. */
export function withSettings(target: Target, changes: Overrides): Target {
  const settings = Object.freeze({ ...target.settings, ...changes });
  const local = target.local && { ...target.local, site: { ...target.local.site, settings } };
  return Object.freeze({ ...target, settings, local });
}

/** Whether this is a local cluster whose stored settings cannot be read until it has been started. */
export function needsStarting({ local, apiReachable, receipt }: Target): boolean {
  return !!local && local.state !== 'absent' && !apiReachable && receipt.cluster.role !== 'worker';
}

/** Builds a command line for a message. It selects this cluster and no other cluster that the host knows. */
export function commandOn({ site, isOneOfSeveral }: NonNullable<Target['local']>, ...words: string[]): string {
  return commandFor(site.receipt.cluster, words, isOneOfSeveral);
}

/** For a remote cluster the command names its context, so it works without an install record on this machine. */
export function commandForTarget({ local, receipt, cluster }: Target, ...words: string[]): string {
  if (local) return commandOn(local, ...words);
  return commandFor({ ...receipt.cluster, context: cluster.access.context, kubeconfig: cluster.access.files }, words);
}

/** Commands that work on the nodes themselves call this first. */
export function requireRunning(local: NonNullable<Target['local']>): void {
  const { distro, site, state } = local;
  if (state === 'running') return;
  const cluster = distro.type === 'k3s' ? 'k3s' : `The ${distro.type} cluster ${site.name}`;
  const [problem, command, remedy] =
    state === 'stopped' ? ['is not running', 'start', 'start'] : ['is not on this host', 'install', 'create'];
  throw new SlipwayError('cluster-not-running', `${cluster} ${problem}.`, {
    fix: `Run \`${commandOn(local, command)}\` to ${remedy} it, then run the same command.`,
  });
}

export function needsServer(command: string): SlipwayError {
  return new SlipwayError('not-a-server', `\`slipway ${command}\` needs a k3s server, and this host is not one.`, {
    fix: 'Run the command on a server, or pass an admin kubeconfig with --kubeconfig.',
  });
}

/** Returns the k3s that is installed on this host, as a server or as a worker. */
export function k3sSite({ cluster, local }: Target): LocalCluster | undefined {
  return cluster.type === 'k3s' && local?.state !== 'absent' ? local?.site : undefined;
}

export function describeCluster({ cluster, local, settings }: Target): string {
  if (!local) return `the existing cluster of context ${cluster.access.context}`;
  return local.distro.type === 'k3s'
    ? `k3s ${settings.kubernetesVersion}`
    : `the ${local.distro.type} cluster ${local.site.name}`;
}

export const describeHost = (): string => `this host (${hostname()})`;

/** Describes the cluster and its location, for the heading of a plan. */
export function describeTarget(target: Target): string {
  return `${describeCluster(target)} ${target.local ? `on ${describeHost()}` : `at ${target.server}`}`;
}
