import type { Settings } from '../../settings/table.ts';
import { readDisks } from './disks.ts';
import { readFirewall } from './firewall.ts';
import { readCgroups, readKernel, readSelinux } from './kernel.ts';
import { type Machine, thisMachine } from './machine.ts';
import { readNetwork } from './network.ts';
import { readPlatform, readPrivilege } from './platform.ts';
import { ETCD_PORTS, INGRESS_PORTS, readListeners, SERVER_PORTS, VXLAN_PORT, WIREGUARD_PORT } from './ports.ts';
import { readRuntime } from './runtime.ts';
import type { HostFacts } from './types.ts';

const TOOLS = ['k3s', 'k3d', 'kind', 'minikube', 'fuse-overlayfs'];

/** Changes nothing and contacts no other machine. */
export async function gatherFacts(settings: Settings, machine: Machine = thisMachine()): Promise<HostFacts> {
  const cgroups = readCgroups(machine);
  const [runtime, privilege, platform, network, kernel, memoryMb] = await Promise.all([
    readRuntime(machine),
    readPrivilege(machine),
    readPlatform(machine),
    readNetwork(machine),
    machine.os === 'linux' ? readKernel(machine, cgroups) : undefined,
    machine.memoryMb(),
  ]);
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
    k3sRole: hasService(machine, 'k3s') ? 'server' : hasService(machine, 'k3s-agent') ? 'worker' : undefined,
    disks: readDisks(machine, settings.dataDir, runtime),
    network,
    listeners: readListeners(machine, [...SERVER_PORTS, ...ETCD_PORTS, ...INGRESS_PORTS, VXLAN_PORT, WIREGUARD_PORT]),
    firewall: readFirewall(machine),
    kernel,
    selinux: readSelinux(machine),
  };
}

function hasService(machine: Machine, name: string): boolean {
  return [`/etc/systemd/system/${name}.service`, `/etc/init.d/${name}`].some(machine.resolve);
}
