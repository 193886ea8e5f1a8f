import type { Finding } from '../engine/findings.ts';
import type { Activity, Plan, Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { HostFacts } from '../host/facts/types.ts';
import type { Kube } from '../kube/client.ts';
import type { Capabilities } from '../kube/cluster.ts';
import type { Overrides } from '../settings/resolve.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';

/** One cluster on this host, with all that is needed to make, start or remove it. */
export interface LocalCluster {
  /** Its name in the distribution's own terms. */
  name: string;
  /** Its name among Slipway's records and directories: `k3s`, `kind-pipeops`. */
  key: string;
  /** With the version, the ranges and the node's name and address filled in. */
  settings: Settings;
  facts: HostFacts;
  receipt: Receipt;
}

export type ClusterState = 'absent' | 'stopped' | 'running';

export const CLUSTER_STARTED = 'cluster.start';
export const CLUSTER_STOPPED = 'cluster.halt';
/** The last of its `remove` steps. */
export const CLUSTER_DELETED = 'cluster.delete';
/** The receipt's kind for a cluster that Slipway made, noted before it is made. No other is ever deleted. */
export const MADE_CLUSTER = 'cluster';

/** For a distribution that can still fail after it has said that it has started. */
export interface StartWatch {
  /** Whether the kubelet has reported since the start. Until then its Node reads as the last one left it. */
  isNodeAlive(kube: Kube, nodeName: string, signal: AbortSignal): Promise<boolean>;
  /** Runs a wait, and ends it with the cause if the start fails meanwhile. */
  during(wait: (signal: AbortSignal) => Promise<void>, signal: AbortSignal): Promise<void>;
}

export interface CheckScope {
  /** Other machines may be contacted. */
  online: boolean;
  monitoring: boolean;
}

/** In the order in which they run. */
export interface CreateSteps {
  /** What the distribution's own configuration on this host means for these steps. It changes nothing. */
  check?(scope: CheckScope, signal: AbortSignal): Promise<Finding[]>;
  download: Plan;
  configure?: Step;
  install?: Step;
  /** Gives the user a kubectl. Nothing waits for it. */
  kubectl?: Step;
  /** After it, the cluster's kubeconfig is in place. */
  start: Step;
  /** Brings the Node's labels and taints up to date, once the API answers. */
  marks?: Step;
}

/** The containers in which a cluster's nodes run. */
export interface Nodes {
  /** Whether there are any, running or not. */
  exist: boolean;
  running: string[];
  /** What a running node has at a path. */
  look(node: string, path: string): Promise<'files' | 'empty' | ''>;
  /** The host's directories that are mounted in them. */
  binds: { node: string; source: string; destination: string }[];
}

/** What the settings ask of a cluster that cannot be changed once it is made. */
export interface MadeCluster {
  /** By the names under which users give them. One that `stays` has an effect elsewhere. */
  fixed: { name: string; was?: string | number | boolean; stays?: boolean }[];
  lacksIngressPorts: boolean;
}

export interface Distro {
  type: DistroType;
  capabilities: Omit<Capabilities, 'ours'>;
  /** Those of them that the user's own configuration on this host changes. */
  configuredCapabilities?(settings: Settings): Partial<Capabilities>;
  /** Where a node sees `volumeDirectory(key)`, when that is not at the host's own path. Volumes' paths begin with it. */
  volumePathInNodes?: string;
  /** The file with the administrator's kubeconfig. It is never the user's own. */
  kubeconfigPath(key: string): string;
  /** Asks nothing of the Kubernetes API, and downloads nothing. */
  state(site: LocalCluster, signal: AbortSignal): Promise<ClusterState>;
  /** Whether Slipway made the cluster that is there, told by its marks, since the receipt may be lost or out of date. */
  isOurs(site: LocalCluster, signal: AbortSignal): Promise<boolean>;
  /** Makes the cluster, or reuses it, starting it if it is stopped. */
  create(site: LocalCluster): CreateSteps;
  /** Stops its nodes on this host, with their pods. It stays stopped until it is started, also over a reboot. */
  stop(site: LocalCluster): Step;
  /** Starts a cluster that is there, and changes none of its settings. */
  start(site: LocalCluster): Step;
  /** Takes away what a failed `create` left. `wasStopped` is whether its programs were ended halfway. */
  abandon?(site: LocalCluster, wasStopped: boolean): Promise<void>;
  /** Gives nothing unless the cluster is Slipway's, and finished. */
  compareWithMade?(site: LocalCluster, given: Overrides, signal: AbortSignal): Promise<MadeCluster | undefined>;
  startWatch?: StartWatch;
  /** Left out where this host is the node. */
  nodes?(site: LocalCluster, signal: AbortSignal): Promise<Nodes>;
  /** Loads an image archive into the nodes on this host. */
  importImage(site: LocalCluster, archive: string, activity: Activity): Promise<void>;
  /** Fetches an image ahead of its pod. Run it beside CLUSTER_STARTED: it waits for the new nodes itself. */
  pullImage?(site: LocalCluster, image: string, activity: Activity): Promise<void>;
  /** The loopback ports that lead to the ingress controller, if the cluster was made with any. */
  ingressPorts?(site: LocalCluster): { http: number; https: number } | undefined;
  /** Adds one node on this host, and waits until it is Ready. */
  addWorker?(site: LocalCluster): Step[];
  /** Deletes the container or VM of one worker. */
  removeWorker?(site: LocalCluster, node: string): Step;
  /** Plans to delete the cluster, with its API up or down. Its volume directory is not touched. */
  remove(site: LocalCluster, signal: AbortSignal): Promise<ClusterDeletion>;
}

export interface ClusterDeletion {
  /** Besides the cluster itself and its volumes, as the user is shown them. */
  removes: string[];
  keeps: string[];
  /** Whether a path on a node goes with the cluster or its volume directory. */
  erases(path: string): boolean;
  /** Whether the nodes are known to write their volumes to this host. A virtual machine's do not. */
  hasVolumesOnHost: boolean;
  nodes?: Nodes;
  /** After it no pod writes to a volume. */
  stop?: Step;
  delete: Step;
}
