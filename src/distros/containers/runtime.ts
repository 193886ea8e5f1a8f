import { imageInMirror } from '../../download/registry.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { type Activity, rawOutput } from '../../engine/plan.ts';
import { type ExecOptions, type ExecResult, exec, lastLines } from '../../host/exec.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { fullImageName } from '../../host/image-name.ts';
import { volumeDirectory } from '../../host/paths.ts';
import type { LocalCluster } from '../distro.ts';
import { type FoundCluster, NATIVE_PLATFORM, toolFailed } from './tool.ts';

export interface NodeContainer {
  name: string;
  status: string;
  restartPolicy?: string;
  /** The role's name as kind or k3d writes it. */
  role: string;
  mounts: { Type?: string; Source: string; Destination: string }[];
}

interface Inspected {
  Name: string;
  State: { Status: string };
  HostConfig?: { RestartPolicy?: { Name: string } };
  Config: { Labels: Record<string, string> | null };
  Mounts: NodeContainer['mounts'] | null;
}

export function runtimeOf(facts: HostFacts): 'docker' | 'podman' {
  return facts.runtime?.program ?? 'docker';
}

/** Runs Docker or Podman, which must succeed, and returns its standard output. */
export async function runtime(facts: HostFacts, args: string[], options: ExecOptions): Promise<string> {
  const argv = [runtimeOf(facts), ...args];
  const result = await exec(argv, options);
  if (result.code !== 0) throw toolFailed(argv, result);
  return result.stdout;
}

export function runtimeUnreachable(program: string, evidence?: string): SlipwayError {
  return new SlipwayError('runtime-unreachable', `${program} does not respond, so the cluster cannot be inspected.`, {
    evidence,
    fix: `Start ${program}, make sure that \`${program} ps\` works for this user, then run the same command.`,
  });
}

/** Each tool's labels for a container's cluster and role, and its names for the roles. */
const LABELS = {
  k3d: { cluster: 'k3d.cluster', role: 'k3d.role', server: 'server', worker: 'agent', balancer: 'loadbalancer' },
  kind: {
    cluster: 'io.x-k8s.kind.cluster',
    role: 'io.x-k8s.kind.role',
    server: 'control-plane',
    worker: 'worker',
    balancer: 'external-load-balancer',
  },
};

/** A cluster's containers, running or not. */
export async function listContainers(
  tool: keyof typeof LABELS,
  { facts, name }: LocalCluster,
  signal: AbortSignal,
): Promise<NodeContainer[]> {
  if (!facts.runtime) return [];
  const { program } = facts.runtime;
  const { cluster, role } = LABELS[tool];
  const listed = await exec([program, 'ps', '--all', '--quiet', '--filter', `label=${cluster}=${name}`], { signal });
  if (listed.code !== 0) throw runtimeUnreachable(program, lastLines(listed.stderr));
  const ids = listed.stdout.split('\n').filter(Boolean);
  if (ids.length === 0) return [];
  const argv = [program, 'container', 'inspect', ...ids];
  const inspected = await exec(argv, { signal });
  // The command fails if a container was deleted in the meantime, but still describes the others.
  if (inspected.code !== 0 && !/no such/i.test(inspected.stderr)) throw toolFailed(argv, inspected);
  return (JSON.parse(inspected.stdout) as Inspected[]).map(({ Name, State, HostConfig, Config, Mounts }) => ({
    name: Name.replace(/^\//, ''),
    status: State.Status,
    restartPolicy: HostConfig?.RestartPolicy?.Name,
    role: Config.Labels?.[role] ?? '',
    mounts: Mounts ?? [],
  }));
}

export const isRunning = ({ status }: NodeContainer): boolean => status === 'running';

export const withRole = (containers: NodeContainer[], ...roles: string[]): NodeContainer[] =>
  containers.filter(({ role }) => roles.includes(role));

/** The cluster that a tool's containers make up, if there are any. */
export async function findCluster(
  tool: keyof typeof LABELS,
  site: LocalCluster,
  signal: AbortSignal,
): Promise<FoundCluster | undefined> {
  const containers = await listContainers(tool, site, signal);
  const { server, worker, balancer } = LABELS[tool];
  const [servers, workers] = [withRole(containers, server), withRole(containers, worker)];
  const nodes = [...servers, ...workers];
  const all = [...nodes, ...withRole(containers, balancer)];
  if (all.length === 0) return undefined;
  // Docker Desktop puts a prefix before the host's paths.
  const mountsVolumes = ({ mounts }: NodeContainer): boolean =>
    mounts.some(({ Source }) => Source.endsWith(volumeDirectory(site.key)));
  return {
    state: servers.length > 0 && all.every(isRunning) ? 'running' : 'stopped',
    isIdle: !all.some(({ status }) => ['running', 'paused', 'restarting'].includes(status)),
    workers: workers.length,
    marked: nodes.length > 0 ? nodes.some(mountsVolumes) : undefined,
    containers: nodes.filter(isRunning).map(({ name }) => name),
    binds: nodes.flatMap(({ name: node, mounts }) =>
      mounts.flatMap(({ Type, Source: source, Destination: destination }) =>
        Type === 'bind' ? { node, source, destination } : [],
      ),
    ),
  };
}

export async function hasImage({ facts }: LocalCluster, image: string, signal: AbortSignal): Promise<boolean> {
  return (await exec([runtimeOf(facts), 'image', 'inspect', '--format', '{{.Id}}', image], { signal })).code === 0;
}

function pull({ facts }: LocalCluster, image: string, { signal, progress }: Activity): Promise<ExecResult> {
  return exec([runtimeOf(facts), 'pull', image], { signal, env: NATIVE_PLATFORM, onLine: rawOutput({ progress }) });
}

/**
 * Pulls an image from the mirror into the host's runtime, and tags it with its usual name. Returns the error text on
 * failure.
 */
export async function pullFromMirror(
  site: LocalCluster,
  image: string,
  activity: Activity,
): Promise<string | undefined> {
  const { registryMirror } = site.settings;
  const name = fullImageName(image);
  // `tag` cannot set a name that contains a digest.
  if (!registryMirror || name.includes('@')) return '';
  const source = imageInMirror(name, registryMirror);
  const { code, stderr } = await pull(site, source, activity);
  if (code !== 0) return lastLines(stderr, 2);
  await runtime(site.facts, ['tag', source, name], { signal: activity.signal });
  return undefined;
}

/** Pulls the image from the mirror if the mirror has it, and otherwise from the image's own registry. */
export async function pullNodeImage(site: LocalCluster, image: string, activity: Activity): Promise<void> {
  const mirrorProblem = await pullFromMirror(site, image, activity);
  if (mirrorProblem === undefined) return;
  const { code, stderr } = await pull(site, fullImageName(image), activity);
  if (code === 0) return;
  const program = runtimeOf(site.facts);
  throw new SlipwayError('node-image-unavailable', `${program} could not pull the node image ${image}.`, {
    evidence: `${mirrorProblem}\n${lastLines(stderr, 2)}`.trim(),
    fix: `Check --kubernetes-version and --node-image. ${program} pulls this image with its own proxy, CA and login, so make \`${program} pull ${image}\` work, then run the same command.`,
  });
}
