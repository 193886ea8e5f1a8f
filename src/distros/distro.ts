import type { Finding } from '../engine/findings.ts';
import type { Activity, Plan, Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { HostFacts } from '../host/facts/types.ts';
import type { Kube } from '../kube/client.ts';
import type { Capabilities } from '../kube/cluster.ts';
import type { Overrides } from '../settings/resolve.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';

/** One cluster on this host, with everything that is needed to create, start or remove it. */
export interface LocalCluster {
  /** The cluster's name as the distribution knows it. */
  name: string;
  /** The name of its receipt and directories, such as `k3s` or `kind-pipeops`. */
  key: string;
  /** The version, the ranges and the node's name and address are already filled in. */
  settings: Settings;
  facts: HostFacts;
  receipt: Receipt;
}

export type ClusterState = 'absent' | 'stopped' | 'running';

export const CLUSTER_STARTED = 'cluster.start';
export const CLUSTER_STOPPED = 'cluster.halt';
/** The ID of the last step that removes a cluster. */
export const CLUSTER_DELETED = 'cluster.delete';
/**
 * The kind of receipt entry for a cluster that Slipway created. It is recorded before the creation. Slipway never
 * deletes any other cluster.
 */
export const MADE_CLUSTER = 'cluster';

/** Watches a distribution that can still fail after it has reported a successful start. */
export interface StartWatch {
  /** Whether the kubelet has reported since the start. Until then, the Node shows the previous kubelet's status. */
  isNodeAlive(kube: Kube, nodeName: string, signal: AbortSignal): Promise<boolean>;
  /** Runs a wait, and aborts it with the cause if the start fails during the wait. */
  during(wait: (signal: AbortSignal) => Promise<void>, signal: AbortSignal): Promise<void>;
}

export interface CheckScope {
  /** Other machines may be contacted. */
  online: boolean;
  monitoring: boolean;
}

/** The steps are listed in the order in which they run. */
export interface CreateSteps {
  /** Checks the distribution's own configuration on this host, without changing anything. */
  check?(scope: CheckScope, signal: AbortSignal): Promise<Finding[]>;
  download: Plan;
  configure?: Step;
  install?: Step;
  /** Installs kubectl for the user. No other step waits for it. */
  kubectl?: Step;
  /** After this step, the cluster's kubeconfig exists. */
  start: Step;
  /** Updates the Node's labels and taints after the API is reachable. */
  marks?: Step;
}

/** The containers in which a cluster's nodes run. */
export interface Nodes {
  /** Whether any node container exists, running or not. */
  exist: boolean;
  running: string[];
  /** Reports what exists at a path in a running node. */
  look(node: string, path: string): Promise<'files' | 'empty' | ''>;
  /** The host directories that are mounted in the nodes. */
  binds: { node: string; source: string; destination: string }[];
}

/** The requested changes that cannot be applied to a cluster after it has been created. */
export interface MadeCluster {
  /** `name` is the flag or variable. `stays` means that the new value is kept, because it has an effect elsewhere. */
  fixed: { name: string; was?: string | number | boolean; stays?: boolean }[];
  lacksIngressPorts: boolean;
}

/** Pulls images before their pods exist. Use it while CLUSTER_STARTED runs: it waits for the new nodes itself. */
export interface ImagePuller {
  pull(image: string, activity: Activity): Promise<void>;
  /** Whether every pod is known to run on the one node that pulls. Otherwise only the agent's image is pulled. */
  takesAllImages: boolean;
  /** The distribution's own images that other pods wait for. */
  systemImages?(activity: Activity): Promise<string[]>;
}

export interface Distro {
  type: DistroType;
  capabilities: Omit<Capabilities, 'ours'>;
  /** Returns the capabilities that the user's own configuration on this host changes. */
  configuredCapabilities?(settings: Settings): Partial<Capabilities>;
  /** Where a node mounts `volumeDirectory(key)`, if that differs from the host's path. Volume paths start with it. */
  volumePathInNodes?: string;
  /** The path of the admin kubeconfig. It is never the user's own kubeconfig. */
  kubeconfigPath(key: string): string;
  /** This does not call the Kubernetes API, and downloads nothing. */
  state(site: LocalCluster, signal: AbortSignal): Promise<ClusterState>;
  /** Whether Slipway created the cluster. It checks the cluster itself, because the receipt may be lost or outdated. */
  isOurs(site: LocalCluster, signal: AbortSignal): Promise<boolean>;
  /** Creates the cluster, or reuses it and starts it if it is stopped. */
  create(site: LocalCluster): CreateSteps;
  /**
   * Stops the nodes on this host and their pods. The cluster remains stopped until it is started, even after a reboot.
   */
  stop(site: LocalCluster): Step;
  /** Starts an existing cluster without changing its settings. */
  start(site: LocalCluster): Step;
  /** Cleans up after a failed `create`. `wasStopped` is whether its processes were interrupted. */
  abandon?(site: LocalCluster, wasStopped: boolean): Promise<void>;
  /** Returns undefined unless Slipway created the cluster and the creation finished. */
  compareWithMade?(site: LocalCluster, given: Overrides, signal: AbortSignal): Promise<MadeCluster | undefined>;
  startWatch?: StartWatch;
  /** This is not defined if the host itself is the node. */
  nodes?(site: LocalCluster, signal: AbortSignal): Promise<Nodes>;
  /** Loads an image archive into the nodes on this host. */
  importImage(site: LocalCluster, archive: string, activity: Activity): Promise<void>;
  /** For a cluster that this run creates. Returns nothing if the user's configuration rules out pulling in advance. */
  imagePuller?(site: LocalCluster): ImagePuller | undefined;
  /** Returns the loopback ports of the ingress controller, if the cluster was created with such ports. */
  ingressPorts?(site: LocalCluster): { http: number; https: number } | undefined;
  /** Adds one node on this host, and waits until it is Ready. */
  addWorker?(site: LocalCluster): Step[];
  /** Deletes the container or VM of one worker. */
  removeWorker?(site: LocalCluster, node: string): Step;
  /** Plans to delete the cluster, with its API up or down. Its volume directory is not touched. */
  remove(site: LocalCluster, signal: AbortSignal): Promise<ClusterDeletion>;
}

export interface ClusterDeletion {
  /** What the user is told will be removed, in addition to the cluster itself and its volumes. */
  removes: string[];
  keeps: string[];
  /** Whether a path on a node is deleted with the cluster or its volume directory. */
  erases(path: string): boolean;
  /** Whether the nodes are known to store their volumes on this host. Nodes in a virtual machine do not. */
  hasVolumesOnHost: boolean;
  nodes?: Nodes;
  /** After this step, no pod writes to a volume. */
  stop?: Step;
  delete: Step;
}
