import { imageInMirror } from '../../download/registry.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { type ExecOptions, type ExecResult, exec, lastLines } from '../../host/exec.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { fullImageName } from '../../host/image-name.ts';
import { volumeFolder } from '../../host/paths.ts';
import type { LocalCluster } from '../distro.ts';
import { toolFailed, type FoundCluster } from './tool.ts';

export interface NodeContainer {
  name: string;
  status: string;
  labels: Record<string, string>;
  /** The host's side of each mount. */
  mounts: string[];
}

interface Inspected {
  Name: string;
  State: { Status: string };
  Config: { Labels: Record<string, string> | null };
  Mounts: { Source: string }[] | null;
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

/** The containers with a label, running or not. */
export async function listContainers(facts: HostFacts, label: string, signal: AbortSignal): Promise<NodeContainer[]> {
  if (!facts.runtime) return [];
  const { program } = facts.runtime;
  const listed = await exec([program, 'ps', '--all', '--quiet', '--filter', `label=${label}`], { signal });
  if (listed.code !== 0) {
    throw new SlipwayError('runtime-unreachable', `${program} does not answer, so the cluster cannot be looked at.`, {
      evidence: lastLines(listed.stderr),
      fix: `Start ${program}, make sure that \`${program} ps\` works for this user, then run the same command.`,
    });
  }
  const ids = listed.stdout.split('\n').filter(Boolean);
  if (ids.length === 0) return [];
  const argv = [program, 'container', 'inspect', ...ids];
  const inspected = await exec(argv, { signal });
  // It fails for a container that went in the meantime, and still describes the others.
  if (inspected.code !== 0 && !/no such/i.test(inspected.stderr)) throw toolFailed(argv, inspected);
  return (JSON.parse(inspected.stdout) as Inspected[]).map(({ Name, State, Config, Mounts }) => ({
    name: Name.replace(/^\//, ''),
    status: State.Status,
    labels: Config.Labels ?? {},
    mounts: (Mounts ?? []).map(({ Source }) => Source),
  }));
}

export const isRunning = ({ status }: NodeContainer): boolean => status === 'running';

/** The cluster that some containers make up. `helpers` are those that are no nodes, such as a load balancer. */
export function clusterOf(
  site: LocalCluster,
  { servers, workers, helpers }: Record<'servers' | 'workers' | 'helpers', NodeContainer[]>,
): FoundCluster | undefined {
  const nodes = [...servers, ...workers];
  const all = [...nodes, ...helpers];
  if (all.length === 0) return undefined;
  // Docker Desktop puts a prefix before the host's paths.
  const mountsVolumes = ({ mounts }: NodeContainer): boolean =>
    mounts.some((source) => source.endsWith(volumeFolder(site.key)));
  return {
    state: servers.length > 0 && all.every(isRunning) ? 'running' : 'stopped',
    workers: workers.length,
    marked: nodes.length > 0 ? nodes.some(mountsVolumes) : undefined,
    containers: nodes.filter(isRunning).map(({ name }) => name),
  };
}

export async function hasImage({ facts }: LocalCluster, image: string, signal: AbortSignal): Promise<boolean> {
  return (await exec([runtimeOf(facts), 'image', 'inspect', '--format', '{{.Id}}', image], { signal })).code === 0;
}

function pull({ facts }: LocalCluster, image: string, { signal, progress }: Activity): Promise<ExecResult> {
  return exec([runtimeOf(facts), 'pull', image], { signal, onLine: (line) => progress(line) });
}

/** Puts the mirror's copy of an image into the host's runtime under its usual name. Returns why not, if it failed. */
export async function pullFromMirror(
  site: LocalCluster,
  image: string,
  activity: Activity,
): Promise<string | undefined> {
  const { registryMirror } = site.settings;
  const name = fullImageName(image);
  // `tag` cannot give an image a name that holds a digest.
  if (!registryMirror || name.includes('@')) return '';
  const source = imageInMirror(name, registryMirror);
  const { code, stderr } = await pull(site, source, activity);
  if (code !== 0) return lastLines(stderr, 2);
  await runtime(site.facts, ['tag', source, name], { signal: activity.signal });
  return undefined;
}

/** From the mirror if that has it, else from the image's own registry. */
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
