import type { Cgroups } from './cgroups.ts';
import { type Machine, rows } from './machine.ts';
import type { Kernel, ModuleName, ModuleState, Selinux } from './types.ts';

const SYSCTLS = ['fs.inotify.max_user_instances', 'fs.inotify.max_user_watches'];

/** Where both exist, the firmware reads the first. */
const BOOT_LINES = ['/boot/firmware/cmdline.txt', '/boot/cmdline.txt'];

export const sysctlPath = (key: string): string => `/proc/sys/${key.replaceAll('.', '/')}`;

export async function readKernel(machine: Machine, { controllers, delegated }: Cgroups): Promise<Kernel> {
  const iptables = machine.run(['iptables', '--version']);
  const bootLine = BOOT_LINES.find(machine.resolve);
  return {
    release: machine.kernelRelease,
    controllers,
    delegated,
    modules: readModules(machine),
    sysctls: Object.fromEntries(
      SYSCTLS.flatMap((key) => {
        const value = Number(machine.read(sysctlPath(key)));
        return value ? [[key, { value, locked: machine.isRoot && !machine.isWritable(sysctlPath(key)) }]] : [];
      }),
    ),
    hasKmsg: !!machine.resolve('/dev/kmsg'),
    bootLine: bootLine ? { path: bootLine, text: machine.read(bootLine) ?? '' } : undefined,
    malformedMount: rows(machine.read('/proc/mounts')).find((fields) => fields.length > 6)?.[1],
    zfsVersion: machine.read('/sys/module/zfs/version')?.trim(),
    iptablesVersion: /v(\d+\.\d+\.\d+)/.exec((await iptables)?.stdout ?? '')?.[1],
  };
}

function readModules(machine: Machine): Kernel['modules'] {
  const folder = `/lib/modules/${machine.kernelRelease}`;
  const builtIn = machine.read(`${folder}/modules.builtin`);
  const installed = machine.read(`${folder}/modules.dep`);
  const stateOf = (name: ModuleName, otherSign?: string): ModuleState => {
    if (machine.resolve(`/sys/module/${name}`) || (otherSign && machine.resolve(otherSign))) return 'loaded';
    if (builtIn?.includes(`/${name}.ko`)) return 'built-in';
    if (installed === undefined) return 'unknown';
    return installed.includes(`/${name}.ko`) ? 'installed' : 'missing';
  };
  return {
    overlay: stateOf('overlay'),
    br_netfilter: stateOf('br_netfilter', '/proc/sys/net/bridge'),
    vxlan: stateOf('vxlan'),
    wireguard: stateOf('wireguard'),
  };
}

export function readSelinux(machine: Machine): Selinux | undefined {
  const enforce = machine.read('/sys/fs/selinux/enforce')?.trim();
  if (enforce === undefined) return undefined;
  const policies = ['', '/targeted'].flatMap((type) => machine.list(`/usr/share/selinux/packages${type}`));
  return {
    mode: enforce === '1' ? 'enforcing' : 'permissive',
    hasK3sPolicy: policies.includes('k3s.pp'),
    hasContainerPolicy: policies.some((file) => file.startsWith('container.pp')),
  };
}
