import { parseJson } from '../../engine/values.ts';
import { lastLines } from '../exec.ts';
import { dockersDaemon, isElsewhere, isOutsideContainer, podmansDaemon, RUNTIME_DEADLINE_MS } from './daemon.ts';
import { type Machine, MB } from './machine.ts';
import type { ContainerRuntime } from './types.ts';

/** The `info` output of Docker, or of Podman, which may also be installed under the name `docker`. */
interface Info {
  ID?: string;
  Name?: string;
  ServerVersion?: string;
  ServerErrors?: string[];
  KernelVersion?: string;
  OperatingSystem?: string;
  NCPU?: number;
  MemTotal?: number;
  CgroupVersion?: string;
  DockerRootDir?: string;
  SecurityOptions?: string[];
  host?: {
    cpus: number;
    memTotal: number;
    cgroupVersion: string;
    kernel: string;
    serviceIsRemote?: boolean;
    security?: { rootless: boolean };
  };
  store?: { graphRoot: string };
  version?: { Version: string };
}

/**
 * Selects `wanted` if it is installed. Otherwise it selects a running Docker, then a running Podman, then whichever is
 * installed.
 */
export async function readRuntime(
  machine: Machine,
  wanted?: ContainerRuntime['program'],
): Promise<ContainerRuntime | undefined> {
  if (wanted && machine.has(wanted)) return ask(machine, wanted);
  const docker = await ask(machine, 'docker');
  if (docker?.state === 'running' || docker?.state === 'remote') return docker;
  const podman = await ask(machine, 'podman');
  return podman?.state === 'running' ? podman : (docker ?? podman);
}

async function ask(machine: Machine, program: ContainerRuntime['program']): Promise<ContainerRuntime | undefined> {
  if (!machine.has(program)) return undefined;
  let daemon = await (program === 'docker' ? dockersDaemon(machine) : podmansDaemon(machine, program, false));
  if (await isElsewhere(machine, daemon)) return { program, state: 'remote', rootless: false, daemon };

  const answer = await machine.run([program, 'info', '--format', '{{json .}}'], RUNTIME_DEADLINE_MS);
  const info = parseJson<Info>(answer?.stdout) ?? {};
  const { host } = info;
  if (host || program === 'podman') {
    daemon = await podmansDaemon(machine, program, host?.serviceIsRemote ?? machine.os === 'darwin');
    if (await isElsewhere(machine, daemon)) return { program: 'podman', state: 'remote', rootless: false, daemon };
  }
  if (answer?.code !== 0 || info.ServerErrors?.length) {
    const said = answer ? info.ServerErrors?.join('\n') || answer.stderr || answer.stdout : 'the command timed out';
    const state = /permission denied/i.test(said) ? 'forbidden' : 'stopped';
    return { program, state, rootless: false, daemon, problem: lastLines(said, 1) };
  }
  const kernel = host?.kernel ?? info.KernelVersion ?? machine.kernelRelease;
  const desktop = info.OperatingSystem === 'Docker Desktop';
  const bytes = host?.memTotal ?? info.MemTotal;
  const cgroups = host?.cgroupVersion ?? info.CgroupVersion;
  return {
    program: host ? 'podman' : program,
    state: 'running',
    // Podman has no ID, and the port of its machine may change.
    daemon: { ...daemon, id: host ? (daemon.context ?? info.store?.graphRoot) : info.ID },
    isOutside: isOutsideContainer(machine, info.Name) || undefined,
    rootless: host?.security?.rootless ?? info.SecurityOptions?.includes('name=rootless') ?? false,
    version: info.version?.Version ?? info.ServerVersion,
    inVm: machine.os === 'darwin' || kernel !== machine.kernelRelease || desktop,
    desktop,
    cpus: host?.cpus ?? info.NCPU,
    // This is rounded down, because minikube rejects a node with even slightly more memory than the runtime has.
    memoryMb: bytes && Math.floor(bytes / MB),
    cgroupVersion: cgroups ? (cgroups.endsWith('1') ? 1 : 2) : undefined,
    dataRoot: info.store?.graphRoot ?? info.DockerRootDir,
  };
}
