import type { ClusterState, Distro, Site } from '../distros/distro.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { KeptSet } from '../kept-data/kept-store.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Overrides } from '../settings/overrides.ts';
import type { Settings } from '../settings/table.ts';

/** The cluster that a command is about, with all that this host and the cluster remember of it. */
export interface Target {
  cluster: Cluster;
  /** This host's record of it. */
  receipt: Receipt;
  /** The overrides, over what is in force, over what is remembered, over the defaults. */
  settings: Settings;
  /** The same without the overrides and the defaults. */
  previous: Overrides;
  /** An existing cluster whose API does not answer is an error. */
  apiReachable: boolean;
  /** For a cluster that runs on this host, or is to. `kept` is data that waits to be reattached to it. */
  local?: { distro: Distro; site: Site; state: ClusterState; kept?: KeptSet };
}

/** The site of a k3s that is installed on this host, in either role. */
export function k3sSite({ cluster, local }: Target): Site | undefined {
  return cluster.type === 'k3s' && local?.state !== 'absent' ? local?.site : undefined;
}

export function describeCluster({ cluster, local, settings }: Target): string {
  if (!local) return `the existing cluster of context ${cluster.access.context}`;
  return local.distro.type === 'k3s'
    ? `k3s ${settings.kubernetesVersion}`
    : `the ${local.distro.type} cluster ${local.site.name}`;
}
