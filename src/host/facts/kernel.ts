import { dirname, resolve } from 'node:path';
import { type Machine, MB, rows, words } from './machine.ts';
import type { Kernel, ModuleState, Selinux } from './types.ts';

const SYSCTLS = ['fs.inotify.max_user_instances', 'fs.inotify.max_user_watches'];

/** Of two files with one name, only the one in the later directory is read. */
const SYSCTL_DIRECTORIES = ['/usr/lib/sysctl.d', '/usr/local/lib/sysctl.d', '/run/sysctl.d', '/etc/sysctl.d'];

/** Where both exist, the firmware reads the first. */
const BOOT_LINES = ['/boot/firmware/cmdline.txt', '/boot/cmdline.txt'];

/** A dot in an interface's name is a slash in a key. */
export const sysctlPath = (key: string): string =>
  `/proc/sys/${key.replace(/[./]/g, (mark) => (mark === '.' ? '/' : '.'))}`;

export async function readKernel(machine: Machine, { controllers, delegated }: Cgroups): Promise<Kernel> {
  const iptables = machine.run(['iptables', '--version']);
  const bootLine = BOOT_LINES.find(machine.resolve);
  const saved = readSavedSysctls(machine);
  const forwarding = saved.get('net.ipv4.ip_forward');
  return {
    release: machine.kernelRelease,
    controllers,
    delegated,
    ...readModules(machine),
    forwardingOffIn: forwarding?.value === 0 ? forwarding.file : undefined,
    sysctls: Object.fromEntries(
      SYSCTLS.flatMap((key) => {
        const value = Number(machine.read(sysctlPath(key)));
        const locked = machine.isRoot && !machine.isWritable(sysctlPath(key));
        return value ? [[key, { value, locked, atBoot: saved.get(key) }]] : [];
      }),
    ),
    hasKmsg: !!machine.resolve('/dev/kmsg'),
    bootLine: bootLine ? { path: bootLine, text: machine.read(bootLine) ?? '' } : undefined,
    malformedMount: rows(machine.read('/proc/mounts')).find((fields) => fields.length > 6)?.[1],
    zfsVersion: machine.read('/sys/module/zfs/version')?.trim(),
    iptablesVersion: /v(\d+\.\d+\.\d+)/.exec((await iptables)?.stdout ?? '')?.[1],
  };
}

/** The files are applied in the order of their names, whichever directory each is in. */
function readSavedSysctls(machine: Machine): Map<string, { file: string; value: number }> {
  const paths = new Map(
    SYSCTL_DIRECTORIES.flatMap((directory) => machine.list(directory).map((file) => [file, `${directory}/${file}`])),
  );
  const files = [...paths].filter(([file]) => file.endsWith('.conf')).sort(([a], [b]) => (a < b ? -1 : 1));
  return new Map(
    files.flatMap(([file, path]) =>
      [...(machine.read(path) ?? '').matchAll(/^\s*-?([\w./]+)\s*=\s*(\d+)/gm)].map(([, key = '', value]) => [
        key.replaceAll('/', '.'),
        { file, value: Number(value) },
      ]),
    ),
  );
}

/**
 * Every standard distribution kernel has these modules. Minimal kernels and kernels for single-board computers often do
 * not.
 */
const FOR_PODS = ['veth', 'bridge', 'nf_conntrack', 'nf_nat', 'xt_conntrack', 'xt_comment', 'xt_multiport'];

function readModules(machine: Machine): Pick<Kernel, 'modules' | 'forbiddenBy' | 'missingForPods' | 'isReplaced'> {
  const directory = `/lib/modules/${machine.kernelRelease}`;
  const builtIn = machine.read(`${directory}/modules.builtin`);
  const installed = machine.read(`${directory}/modules.dep`);
  const stateOf = (name: string, otherSign?: string): ModuleState => {
    if (machine.resolve(`/sys/module/${name}`) || (otherSign && machine.resolve(otherSign))) return 'loaded';
    if (builtIn?.includes(`/${name}.ko`)) return 'built-in';
    if (installed === undefined) return 'unknown';
    return installed.includes(`/${name}.ko`) ? 'installed' : 'missing';
  };
  const modules = {
    overlay: stateOf('overlay'),
    br_netfilter: stateOf('br_netfilter', '/proc/sys/net/bridge'),
    vxlan: stateOf('vxlan'),
    wireguard: stateOf('wireguard'),
  };
  return {
    modules,
    forbiddenBy: readForbidden(machine, Object.keys(modules)),
    // Without the list of built-in modules, no module can be reported as missing.
    missingForPods: builtIn ? FOR_PODS.filter((name) => stateOf(name) === 'missing') : [],
    isReplaced: !machine.resolve(directory) && machine.list('/lib/modules').length > 0,
  };
}

/**
 * Hardening profiles disable a module with an `install` command that loads nothing. `blacklist` alone does not stop
 * modprobe.
 */
function readForbidden(machine: Machine, names: string[]): Record<string, string> {
  const isLocked = machine.read('/proc/sys/kernel/modules_disabled')?.trim() === '1';
  if (isLocked) return Object.fromEntries(names.map((name) => [name, 'kernel.modules_disabled']));
  const files = machine
    .list('/etc/modprobe.d')
    .flatMap((name) => (name.endsWith('.conf') ? `/etc/modprobe.d/${name}` : []));
  return Object.fromEntries(
    files.flatMap((file) =>
      rows(machine.read(file)).flatMap(([verb, module = '', command = '']) => {
        const name = module.replaceAll('-', '_');
        return verb === 'install' && names.includes(name) && /(^|\/)(true|false)$/.test(command) ? [[name, file]] : [];
      }),
    ),
  );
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

const ROOT = '/sys/fs/cgroup';

interface Cgroups {
  version?: 1 | 2;
  controllers: string[];
  delegated?: string[];
  /** The lowest limits that apply to this process, or Infinity. */
  cpus: number;
  memoryMb: number;
}

export function readCgroups(machine: Machine): Cgroups {
  const unified = machine.read(`${ROOT}/cgroup.controllers`);
  const membership = rows(machine.read('/proc/self/cgroup')).map(([line = '']) => line.split(':'));

  /** The limits of parent cgroups also apply. */
  const tightest = (controller: string, limitIn: (directory: string) => number): number => {
    const own = membership.find(([, names = '']) => names.split(',').includes(controller))?.[2] ?? '/';
    const limits = lineage(own).map((group) => limitIn(resolve(ROOT, controller, `.${group}`)));
    return Math.min(...limits.filter((limit) => limit > 0));
  };
  const number = (path: string): number => Number(machine.read(path));

  if (unified !== undefined) {
    const { uid } = machine.user;
    const delegated = machine.read(`${ROOT}/user.slice/user-${uid}.slice/user@${uid}.service/cgroup.controllers`);
    return {
      version: 2,
      controllers: words(unified),
      delegated: delegated === undefined ? undefined : words(delegated),
      cpus: tightest('', (directory) => {
        const [quota, period] = words(machine.read(`${directory}/cpu.max`));
        return Number(quota) / Number(period);
      }),
      memoryMb: tightest('', (directory) => number(`${directory}/memory.max`) / MB),
    };
  }
  const controllers = rows(machine.read('/proc/cgroups')).flatMap(([name = '', , , on]) => (on === '1' ? [name] : []));
  return {
    version: machine.list(ROOT).length > 0 ? 1 : undefined,
    controllers,
    cpus: tightest(
      'cpu',
      (directory) => number(`${directory}/cpu.cfs_quota_us`) / number(`${directory}/cpu.cfs_period_us`),
    ),
    memoryMb: tightest('memory', (directory) => number(`${directory}/memory.limit_in_bytes`) / MB),
  };
}

/** A path and each of its parents, nearest first. */
export function lineage(path: string): string[] {
  return dirname(path) === path ? [path] : [path, ...lineage(dirname(path))];
}
