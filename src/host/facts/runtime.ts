import { parseJson } from '../../engine/values.ts';
import { lastLines } from '../exec.ts';
import { type Machine, MB } from './machine.ts';
import type { ContainerRuntime } from './types.ts';

const DEADLINE_MS = 15_000;

/** Docker's answer, or Podman's, which may also be installed under the name `docker`. */
interface Info {
  ServerVersion?: string;
  ServerErrors?: string[];
  KernelVersion?: string;
  OperatingSystem?: string;
  NCPU?: number;
  MemTotal?: number;
  CgroupVersion?: string;
  DockerRootDir?: string;
  SecurityOptions?: string[];
  host?: { cpus: number; memTotal: number; cgroupVersion: string; kernel: string; security?: { rootless: boolean } };
  store?: { graphRoot: string };
  version?: { Version: string };
}

/** Docker if it runs, else Podman if it does, else whichever is installed. */
export async function readRuntime(machine: Machine): Promise<ContainerRuntime | undefined> {
  const docker = await ask(machine, 'docker');
  if (docker?.state === 'running') return docker;
  const podman = await ask(machine, 'podman');
  return podman?.state === 'running' ? podman : (docker ?? podman);
}

async function ask(machine: Machine, program: ContainerRuntime['program']): Promise<ContainerRuntime | undefined> {
  if (!machine.has(program)) return undefined;
  const answer = await machine.run([program, 'info', '--format', '{{json .}}'], DEADLINE_MS);
  const info = parseJson<Info>(answer?.stdout) ?? {};
  if (answer?.code !== 0 || info.ServerErrors?.length) {
    const said = answer ? info.ServerErrors?.join('\n') || answer.stderr || answer.stdout : 'no answer in time';
    const state = /permission denied/i.test(said) ? 'forbidden' : 'stopped';
    return { program, state, rootless: false, problem: lastLines(said, 1) };
  }
  const { host } = info;
  const kernel = host?.kernel ?? info.KernelVersion ?? machine.kernelRelease;
  const desktop = info.OperatingSystem === 'Docker Desktop';
  const bytes = host?.memTotal ?? info.MemTotal;
  const cgroups = host?.cgroupVersion ?? info.CgroupVersion;
  return {
    program: host ? 'podman' : program,
    state: 'running',
    rootless: host?.security?.rootless ?? info.SecurityOptions?.includes('name=rootless') ?? false,
    version: info.version?.Version ?? info.ServerVersion,
    inVm: machine.os === 'darwin' || kernel !== machine.kernelRelease || desktop,
    desktop,
    cpus: host?.cpus ?? info.NCPU,
    // Rounded down, since minikube refuses a node with even a part of a megabyte more than the runtime has.
    memoryMb: bytes && Math.floor(bytes / MB),
    cgroupVersion: cgroups ? (cgroups.endsWith('1') ? 1 : 2) : undefined,
    dataRoot: info.store?.graphRoot ?? info.DockerRootDir,
  };
}
