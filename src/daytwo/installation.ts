import type { ClusterState, Site } from '../distros/distro.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Settings } from '../settings/table.ts';

/** A cluster as a command found it. */
export interface Installation {
  cluster: Cluster;
  receipt: Receipt;
  settings: Settings;
  answers: boolean;
  local?: { site: Site; state: ClusterState };
}

/** The site of a k3s that is installed on this host, in either role. */
export function k3sSite({ cluster, local }: Installation): Site | undefined {
  return cluster.type === 'k3s' && local?.state !== 'absent' ? local?.site : undefined;
}

/** For file names: 20261225-120000, in UTC. */
export function timeStamp(): string {
  return new Date().toISOString().replace(/[-:]/g, '').replace('T', '-').slice(0, 15);
}
