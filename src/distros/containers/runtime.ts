import { SlipwayError } from '../../engine/errors.ts';
import { type ExecOptions, exec, lastLines } from '../../host/exec.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { volumeFolder } from '../../host/paths.ts';
import type { Site } from '../distro.ts';
import { toolFailed } from './failures.ts';
import type { Found } from './tool.ts';

export interface Container {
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
export async function listContainers(facts: HostFacts, label: string, signal: AbortSignal): Promise<Container[]> {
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

export const isRunning = ({ status }: Container): boolean => status === 'running';

/** The cluster that some containers make up. `helpers` are those that are no nodes, such as a load balancer. */
export function clusterOf(
  site: Site,
  { servers, workers, helpers }: Record<'servers' | 'workers' | 'helpers', Container[]>,
): Found | undefined {
  const nodes = [...servers, ...workers];
  const all = [...nodes, ...helpers];
  if (all.length === 0) return undefined;
  // Docker Desktop puts a prefix before the host's paths.
  const mountsVolumes = ({ mounts }: Container): boolean =>
    mounts.some((source) => source.endsWith(volumeFolder(site.key)));
  return {
    state: servers.length > 0 && all.every(isRunning) ? 'running' : 'stopped',
    workers: workers.length,
    marked: nodes.length > 0 ? nodes.some(mountsVolumes) : undefined,
    containers: nodes.filter(isRunning).map(({ name }) => name),
  };
}
