import { chooseDistro } from '../distros/choose.ts';
import type { Caller } from '../engine/caller.ts';
import { isPublic, nodeAddresses } from '../host/facts/addresses.ts';
import { gatherFacts } from '../host/facts/gather.ts';
import type { ContainerRuntime, Disk, HostFacts } from '../host/facts/types.ts';
import { count, size } from '../preflight/check.ts';
import type { Report } from './action.ts';

/** Succeeds even if no cluster type can run on this host, because that is also a valid result. */
export async function run({ settings }: Caller): Promise<Report> {
  const host = await gatherFacts(settings);
  const { choice, candidates } = chooseDistro(host, settings);
  const won = candidates.find(({ type, eligible }) => eligible && type === choice?.type);
  const others = candidates
    .filter((candidate) => candidate !== won)
    .flatMap(({ type, eligible, reasons }) =>
      reasons.map((reason, index) =>
        index === 0 ? [type, eligible ? 'can run' : 'cannot run', reason] : ['', '', reason],
      ),
    );
  const reasons = choice?.reasons ?? ['No cluster type can run on this host in its current state.'];
  return {
    json: { host, choice: choice ?? null, candidates },
    text: [
      { title: 'This host', table: factRows(host) },
      { title: `\nChoice: ${choice?.type ?? 'none'}`, table: reasons.map((reason) => [reason]) },
      '',
      { table: others },
      !won && '\n`slipway check --cluster-type TYPE` shows how to fix each of these.',
    ],
  };
}

const joined = (parts: unknown[]): string => parts.filter(Boolean).join(', ');

function factRows(host: HostFacts): string[][] {
  const { container, hypervisor, disks, firewall, selinux } = host;
  const addresses = nodeAddresses(host).map(
    (each) =>
      `${each.address} (${joined([each.interface, isPublic(each.address) && 'public', each.leased && 'DHCP'])})`,
  );
  const rows = {
    Name: host.hostname,
    System: joined([
      host.release.name,
      host.arch,
      host.init !== 'none' && host.init,
      host.cgroupVersion && `cgroup v${host.cgroupVersion}`,
      selinux && `SELinux ${selinux.mode}`,
    ]),
    Machine: joined([
      host.raspberryPi,
      host.personal ?? (!host.wsl && !host.ci && 'server'),
      host.cloud,
      hypervisor && (hypervisor === 'unknown' ? 'VM' : `${hypervisor} VM`),
      host.wsl && `WSL ${host.wsl}`,
      container && `${container.unprivileged ? 'unprivileged ' : ''}${container.type} container`,
      host.ci && `${host.ci} job`,
    ]),
    Size: `${count(host.cpus, 'CPU')}, ${size(host.memoryMb)} of memory`,
    Disk: describeDisk(host.os === 'linux' ? disks.data : disks.volumes),
    User: `${host.user.name}${{ root: host.user.uid === 0 ? '' : ', through sudo', sudo: ', may use sudo', none: ', no sudo' }[host.privilege]}`,
    Containers: describeRuntime(host.runtime, disks.runtime),
    Installed: joined(host.tools),
    Addresses: joined(addresses),
    Firewall: firewall?.program,
    Proxy: host.network.proxy,
  };
  return Object.entries(rows).flatMap(([label, text]) => (text ? [[label, text]] : []));
}

function describeDisk({ path, fsType, freeMb, totalMb }: Disk): string {
  const room = freeMb !== undefined && totalMb ? `${size(freeMb)} free of ${size(totalMb)} for ` : '';
  return `${room}${path} (${fsType})`;
}

function describeRuntime(runtime: ContainerRuntime | undefined, disk: Disk | undefined): string {
  if (!runtime) return 'neither Docker nor Podman';
  const { program, version, state, rootless, inVm, cpus = 0, memoryMb = 0 } = runtime;
  return joined([
    version ? `${program} ${version}` : program,
    state === 'remote' ? `on another machine, at ${runtime.daemon?.address}` : state,
    rootless && 'rootless',
    inVm && `in a VM with ${count(cpus, 'CPU')} and ${size(memoryMb)}`,
    disk?.freeMb !== undefined && `${size(disk.freeMb)} of disk free`,
  ]);
}
