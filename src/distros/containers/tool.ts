import { basename, join } from 'node:path';
import { ensureTool } from '../../download/tools.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { plainText } from '../../engine/redact.ts';
import { commandFailed, type ExecOptions, type ExecResult, exec, lastLines } from '../../host/exec.ts';
import { clusterDirectory } from '../../host/paths.ts';
import type { ClusterState, Distro, LocalCluster, Nodes } from '../distro.ts';

type ToolType = 'kind' | 'k3d' | 'minikube';

/** The current state of the cluster that has the requested name. */
export interface FoundCluster {
  state: Exclude<ClusterState, 'absent'>;
  /** True if no node is running or paused. In contrast, `state` is `stopped` as soon as one node is stopped. */
  isIdle: boolean;
  workers: number;
  /**
   * Whether the nodes mount Slipway's volume directory, which shows that Slipway created them. Unknown for virtual
   * machines.
   */
  marked: boolean | undefined;
  /** The running nodes, if they are containers. */
  containers: string[];
  /** The bind mounts of all nodes, running or not. */
  binds?: Nodes['binds'];
}

/** The settings that cannot change after a cluster is created, keyed by their flag or variable. */
export type Shape = Record<string, string | number | boolean | undefined>;

export type IngressPorts = { http: number; https: number };

/** What differs between kind, k3d and minikube. `containerDistro` builds a `Distro` from it. */
export interface ClusterTool extends Pick<Distro, 'capabilities' | 'imagePuller'> {
  type: ToolType;
  volumePathInNodes: string;
  find(site: LocalCluster, signal: AbortSignal): Promise<FoundCluster | undefined>;
  workers(site: LocalCluster): number | undefined;
  /** Throws for settings that the tool cannot honour. */
  shape(site: LocalCluster): Shape;
  /** Returns the node image, if Slipway chooses it and not the tool. */
  nodeImage?(site: LocalCluster): string | undefined;
  /** Its nodes read the mirror and the CA from a mounted directory at each pull, so a change needs no new cluster. */
  followsRegistryFiles?: true;
  /** Whether the tool maps host ports for ingress, which it can do only when it creates the cluster. */
  mapsIngressOnce?: true;
  /** Returns warnings to show before the cluster is created. */
  cautions?(site: LocalCluster): Promise<string[]>;
  make(site: LocalCluster, activity: Activity): Promise<IngressPorts | undefined>;
  start(site: LocalCluster, activity: Activity): Promise<unknown>;
  stop(site: LocalCluster, activity: Activity): Promise<unknown>;
  /** Configures what the tool has no option for, in the running nodes of a cluster that Slipway created. */
  configureNodes?(site: LocalCluster, activity: Activity, except?: string[]): Promise<void>;
  kubeconfig(site: LocalCluster, activity: Activity): Promise<string>;
  /** `make` already writes the kubeconfig to `kubeconfigPath`, so `kubeconfig` does not have to be called after it. */
  makeWritesKubeconfig?: boolean;
  addWorker?(site: LocalCluster, activity: Activity): Promise<unknown>;
  /** It does nothing if the cluster has no container or VM of that name. */
  removeWorker(site: LocalCluster, node: string, activity: Activity): Promise<unknown>;
  importImage(site: LocalCluster, archive: string, activity: Activity): Promise<unknown>;
  delete(site: LocalCluster, activity: Activity): Promise<unknown>;
}

export function kubeconfigPath(key: string): string {
  return join(clusterDirectory(key), 'kubeconfig');
}

/** The tools' final hints refer to their private kubeconfig, and would mislead the user. */
const ABOUT_KUBECTL = /kubectl|kubeconfig|You can now use|what to do next/i;

/** Users set this variable to build images for their servers' CPU, but a node does not boot under emulation. */
export const NATIVE_PLATFORM = { DOCKER_DEFAULT_PLATFORM: undefined };

export interface ToolOptions extends Pick<ExecOptions, 'env' | 'input'> {
  /** Set this if the output is data that may contain a key. It is then neither shown nor logged as progress. */
  quiet?: boolean;
}

/** Always run kind, k3d and minikube through this. They edit the file in KUBECONFIG, which must never be the user's. */
export async function runTool(
  type: ToolType,
  site: LocalCluster,
  args: string[],
  activity: Activity,
  { env, input, quiet }: ToolOptions = {},
): Promise<string> {
  const program = await ensureTool(type, site.settings, activity);
  const show = (line: string): void => {
    const text = plainText(line).replace(/^(INFO\[\d+\]|[^\p{L}\p{N}])+/u, '');
    if (text && !ABOUT_KUBECTL.test(text)) activity.progress(text.trim(), 'raw');
  };
  const result = await exec([program, ...args], {
    signal: activity.signal,
    input,
    env: { KUBECONFIG: kubeconfigPath(site.key), ...NATIVE_PLATFORM, ...env },
    onLine: quiet ? undefined : show,
  });
  if (result.code !== 0) throw toolFailed([type, ...args], result);
  return result.stdout;
}

/** An activity for read-only calls, which have no progress to report. */
export function silently(signal: AbortSignal): Activity {
  return { signal, progress: () => {}, warn: () => {} };
}

interface KnownFailure {
  text: RegExp;
  code: string;
  cause: string;
  fix: string;
}

/** The first match is used, so causes are listed before their consequences. */
const KNOWN: KnownFailure[] = [
  {
    text: /no space left on device|RSRC_DOCKER_STORAGE|RSRC_PODMAN_STORAGE/i,
    code: 'disk-full',
    cause: "the container runtime's disk is full",
    fix: 'Free some space (`docker system df` shows what uses it), then run the same command.',
  },
  {
    text: /cannot connect to (the docker daemon|podman)|runtime failed to list nodes|permission denied while trying to connect|PROVIDER_\w+_(NOT_RUNNING|NEWGRP)/i,
    code: 'runtime-unreachable',
    cause: 'the container runtime does not respond',
    fix: 'Start Docker or Podman, make sure that this user may use it, then run the same command.',
  },
  {
    text: /port is already allocated|address already in use|ports are not available/i,
    code: 'port-taken',
    cause: 'another process or cluster uses one of its ports',
    fix: 'Stop the process that listens on that port, then run the same command.',
  },
  {
    text: /toomanyrequests/i,
    code: 'node-image-unavailable',
    cause: "the registry's pull limit is reached",
    fix: 'Log in with `docker login`, or pass --registry-mirror, then run the same command.',
  },
  {
    text: /failed to pull image|manifest unknown|manifest for \S+ not found|pull access denied/i,
    code: 'node-image-unavailable',
    cause: 'an image for its nodes could not be pulled',
    fix: 'Check --kubernetes-version and --node-image, and that Docker or Podman itself reaches the registry.',
  },
  {
    text: /requires cgroup v2|requires setting systemd property "Delegate=yes"/,
    code: 'rootless-cgroups',
    cause: 'a rootless runtime needs cgroup v2, with its controllers delegated to this user',
    fix: 'Boot with cgroup v2, set Delegate=yes for user@.service and log in again; or use a rootful runtime.',
  },
  {
    text: /too many open files/i,
    code: 'inotify-exhausted',
    cause: "the host's inotify limits are used up",
    fix: 'Run `slipway check --fix` to raise them, then run the same command.',
  },
  {
    text: /could not find a log line that matches/,
    code: 'node-did-not-boot',
    cause: 'a node did not boot',
    fix: "Run `slipway check`, and make sure that the node image is one of kind's and suits this CPU.",
  },
  {
    text: /node\(s\) already exist for a cluster|a cluster with that name already exists|conflicting container name|container name "[^"]+" is already in use/,
    code: 'cluster-name-taken',
    cause: 'the name of the cluster or of one of its nodes is already in use',
    fix: 'Choose another name with --name.',
  },
  {
    text: /unable to decode config|error unmarshaling|could not determine kind|unknown (apiVersion|kind)|Schema Validation failed|invalid configuration/i,
    code: 'distro-config-refused',
    cause: 'it rejects its configuration',
    fix: 'Correct the file passed with --distro-config, or remove the setting with --unset distro-config.',
  },
  {
    text: /RSRC_(INSUFFICIENT|OVER_ALLOC|DOCKER)_\w+/,
    code: 'minikube-resources',
    cause: 'the requested CPUs or memory are outside its limits',
    fix: "Set MINIKUBE_CPUS and MINIKUBE_MEMORY within what the host, or Docker's virtual machine, has; or use k3d.",
  },
  {
    text: /DRV_(NOT_DETECTED|NOT_HEALTHY|UNSUPPORTED\w*|AS_ROOT)|PROVIDER_\w+|GUEST_DRIVER_MISMATCH/,
    code: 'minikube-driver',
    cause: 'it cannot use its driver',
    fix: 'Install or start what the driver needs, or choose another with MINIKUBE_DRIVER.',
  },
  {
    text: /K8S_(DOWNGRADE|OLD|NEW)_UNSUPPORTED|K8S_FAIL_CONNECT|Unable to parse.*version/,
    code: 'version-unsupported',
    cause: 'it cannot run that Kubernetes version',
    fix: 'Choose another with --kubernetes-version.',
  },
  {
    text: /error execution phase wait-control-plane/,
    code: 'control-plane-not-healthy',
    cause: 'the control plane was not healthy within the time that kubeadm gives it',
    fix: 'Free some CPU and memory, check any kubeadm patch in --distro-config, then run the same command.',
  },
];

/** Explains why kind, k3d, minikube or the runtime failed, if its output matches a known failure. */
export function toolFailed(argv: string[], result: ExecResult): SlipwayError {
  const output = plainText(`${result.stdout}\n${result.stderr}`);
  const known = KNOWN.find(({ text }) => text.test(output));
  if (!known) return commandFailed(argv, result);
  const lines = output.split('\n');
  const from = lines.findLastIndex((line) => known.text.test(line));
  return new SlipwayError(known.code, `${basename(argv[0] ?? '')} failed: ${known.cause}.`, {
    evidence: lastLines(lines.slice(from, from + 4).join('\n')),
    fix: known.fix,
  });
}
