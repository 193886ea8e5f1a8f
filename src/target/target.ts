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

/** The cluster that a command is about, with all that this host and the cluster remember of it. It is frozen. */
export interface Target {
  readonly cluster: Cluster;
  /** The address of the API, for a cluster that is reached through a context. */
  readonly server?: string;
  /** This host's record of it. */
  readonly receipt: Receipt;
  /** The overrides, over what is in force, over what is remembered, over the defaults. */
  readonly settings: Settings;
  /** The same without the overrides and the defaults. */
  readonly previous: Overrides;
  /** An existing cluster whose API does not answer is an error. */
  readonly apiReachable: boolean;
  /** Why a cluster that is running could not be read. */
  readonly apiError?: SlipwayError;
  /** Those that earlier runs left open, and that this command may meet. */
  readonly transactions: Transaction[];
  /** For a cluster that runs on this host, or is to. `kept` is data that waits to be reattached to it. */
  readonly local?: {
    distro: Distro;
    site: LocalCluster;
    state: ClusterState;
    kept?: KeptSet;
    isOneOfSeveral?: boolean;
  };
}

/** The same cluster, with settings that a command has worked out. */
export function withSettings(target: Target, changes: Overrides): Target {
  const settings = Object.freeze({ ...target.settings, ...changes });
  const local = target.local && { ...target.local, site: { ...target.local.site, settings } };
  return Object.freeze({ ...target, settings, local });
}

/** A cluster on this host whose own settings cannot be read until it has been started. */
export function needsStarting({ local, apiReachable, receipt }: Target): boolean {
  return !!local && local.state !== 'absent' && !apiReachable && receipt.cluster.role !== 'worker';
}

/** For advice: the command line that means this cluster, and no other that the host knows. */
export function commandOn({ site, isOneOfSeveral }: NonNullable<Target['local']>, ...words: string[]): string {
  return commandFor(site.receipt.cluster, words, isOneOfSeveral);
}

/** For commands that work on the nodes themselves. */
export function requireRunning(local: NonNullable<Target['local']>): void {
  const { distro, site, state } = local;
  if (state === 'running') return;
  const cluster = distro.type === 'k3s' ? 'k3s' : `The ${distro.type} cluster ${site.name}`;
  const [problem, command, remedy] =
    state === 'stopped' ? ['is not running', 'start', 'start'] : ['is not on this host', 'install', 'make'];
  throw new SlipwayError('cluster-not-running', `${cluster} ${problem}.`, {
    fix: `Run \`${commandOn(local, command)}\` to ${remedy} it, then the same command.`,
  });
}

export function needsServer(command: string): SlipwayError {
  return new SlipwayError('not-a-server', `\`slipway ${command}\` needs a k3s server, and this host is not one.`, {
    fix: "Run it on a server, or give --kubeconfig an administrator's file.",
  });
}

/** The site of a k3s that is installed on this host, in either role. */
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

/** With where it is, for the heading of a change. */
export function describeTarget(target: Target): string {
  return `${describeCluster(target)} ${target.local ? `on ${describeHost()}` : `at ${target.server}`}`;
}
