import { join } from 'node:path';
import type { Activity } from '../../engine/plan.ts';
import { clusterFolder } from '../../host/paths.ts';
import type { ClusterState, Distro, LocalCluster } from '../distro.ts';

export type ToolType = 'kind' | 'k3d' | 'minikube';

/** A cluster of the wanted name, as it is now. */
export interface FoundCluster {
  state: Exclude<ClusterState, 'absent'>;
  workers: number;
  /** Whether its nodes mount our volume folder, as no cluster of anyone else's does. Unknown for virtual machines. */
  marked: boolean | undefined;
  /** Its running nodes, where they are containers. */
  containers: string[];
}

/** The settings that are fixed when a cluster is made, by the names under which users give them. */
export type Shape = Record<string, string | number | boolean | undefined>;

export type IngressPorts = { http: number; https: number };

/** What differs between kind, k3d and minikube. `containerDistro` makes a distribution of it. */
export interface ClusterTool extends Pick<Distro, 'capabilities' | 'importImage' | 'pullImage'> {
  type: ToolType;
  volumePathInNodes: string;
  find(site: LocalCluster, signal: AbortSignal): Promise<FoundCluster | undefined>;
  workers(site: LocalCluster): number | undefined;
  /** Throws for settings that the tool cannot honour. */
  shape(site: LocalCluster): Shape;
  /** The image that the host's runtime needs, where Slipway and not the tool decides it. */
  nodeImage?(site: LocalCluster): string | undefined;
  /** Its nodes read the mirror and the CA from a mounted folder at each pull, so a change needs no new cluster. */
  followsRegistryFiles?: true;
  /** What the user should know before the cluster is made. */
  cautions?(site: LocalCluster): Promise<string[]>;
  make(site: LocalCluster, activity: Activity): Promise<IngressPorts | undefined>;
  start(site: LocalCluster, activity: Activity): Promise<void>;
  /** Sets up what the tool has no option for, in the running nodes of a cluster of ours. */
  configureNodes?(site: LocalCluster, activity: Activity, except?: string[]): Promise<void>;
  kubeconfig(site: LocalCluster, activity: Activity): Promise<string>;
  /** `make` leaves the same at `kubeconfigPath`, so that it need not be asked for. */
  makeWritesKubeconfig?: boolean;
  addWorker?(site: LocalCluster, activity: Activity): Promise<void>;
  delete(site: LocalCluster, activity: Activity): Promise<void>;
}

export function kubeconfigPath(key: string): string {
  return join(clusterFolder(key), 'kubeconfig');
}
