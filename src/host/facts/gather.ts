import type { Settings } from '../../settings/table.ts';
import { readDirectories } from './directories.ts';
import { readDisks, withFileTypes } from './disks.ts';
import { readClosingRule, readFirewall } from './firewall.ts';
import { readGuards } from './guards.ts';
import { readCgroups, readKernel, readSelinux } from './kernel.ts';
import { type Machine, rows, thisMachine } from './machine.ts';
import { readNetwork } from './network.ts';
import { readPlatform, readPrivilege } from './platform.ts';
import {
  ETCD_LOCAL_PORTS,
  ETCD_PORTS,
  INGRESS_PORTS,
  readListeners,
  SERVER_PORTS,
  VXLAN_PORT,
  WIREGUARD_PORTS,
} from './ports.ts';
import { readRuntime } from './runtime.ts';
import type { ContainerRuntime, HostFacts } from './types.ts';

const TOOLS = ['k3s', 'k3d', 'kind', 'minikube', 'fuse-overlayfs'];
const PORTS = [
  ...SERVER_PORTS,
  ...ETCD_PORTS,
  ...ETCD_LOCAL_PORTS,
  ...INGRESS_PORTS,
  VXLAN_PORT,
  ...Object.values(WIREGUARD_PORTS),
];

/** Changes nothing and contacts no other machine. */
export async function gatherFacts(
  settings: Settings,
  machine: Machine = thisMachine(),
  program?: ContainerRuntime['program'],
): Promise<HostFacts> {
  const cgroups = readCgroups(machine);
  const k3sRole = hasService(machine, 'k3s') ? 'server' : hasService(machine, 'k3s-agent') ? 'worker' : undefined;
  const firewall = readFirewall(machine);
  const [runtime, privilege, platform, network, kernel, memoryMb, closingRule] = await Promise.all([
    readRuntime(machine, program),
    readPrivilege(machine),
    readPlatform(machine),
    readNetwork(machine),
    machine.os === 'linux' ? readKernel(machine, cgroups) : undefined,
    machine.memoryMb(),
    k3sRole || firewall ? undefined : readClosingRule(machine),
  ]);
  const disks = readDisks(machine, settings.dataDir, runtime);
  let listeners: HostFacts['listeners'] | undefined;
  return {
    hostname: machine.hostname,
    os: machine.os,
    arch: machine.arch,
    ...platform,
    cpus: Math.min(machine.cpus, Math.ceil(cgroups.cpus)),
    memoryMb: Math.min(memoryMb, Math.round(cgroups.memoryMb)),
    privilege,
    user: machine.user,
    cgroupVersion: cgroups.version,
    runtime,
    tools: TOOLS.filter(machine.has),
    k3sRole,
    disks: k3sRole ? disks : { ...disks, data: await withFileTypes(machine, disks.data) },
    ...(machine.os === 'linux' && {
      directories: readDirectories(machine, settings.dataDir),
      guards: readGuards(machine, !!k3sRole),
      names: readNames(machine),
    }),
    network,
    // Finding each socket's process is slow on a busy node, and only the checks need it.
    get listeners() {
      listeners ??= readListeners(machine, PORTS);
      return listeners;
    },
    firewall,
    closingRule,
    kernel,
    selinux: readSelinux(machine),
  };
}

function readNames(machine: Machine): HostFacts['names'] {
  const lines = (path: string): string[][] => rows(machine.read(path)?.replace(/#.*/g, '').toLowerCase());
  const [, ...search] = lines('/etc/resolv.conf').findLast(([key]) => key === 'search' || key === 'domain') ?? [];
  return {
    localhost: lines('/etc/hosts').flatMap(([address = '', ...names]) => (names.includes('localhost') ? address : [])),
    search: search.filter((domain) => domain !== '.'),
  };
}

function hasService(machine: Machine, name: string): boolean {
  return [`/etc/systemd/system/${name}.service`, `/etc/init.d/${name}`].some(machine.resolve);
}
