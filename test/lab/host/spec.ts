import { dirname, join } from 'node:path';
import { slipwayBinary } from '../paths.ts';

export type HostOptions = {
  /** A running Docker, with the kind node image loaded. */
  docker?: boolean;
  /** Limits of the host's cgroup. /proc still shows the whole machine. */
  memoryMb?: number;
  cpus?: number;
  /** eth1, on a second bridge: at 10.78.0.N/24, or at the given address, such as 203.0.113.5/24. */
  secondNic?: boolean | string;
  /** The default route uses eth0 unless this is set. A route through eth1 reaches nothing. */
  defaultRoute?: boolean | 'eth1';
  /** The host's name, where it must differ from its name in the lab. */
  hostname?: string;
  /**
   * Maps a path in the host to a file or directory of this machine. It is read-only, unless set as `{ writable: path
   * }`.
   */
  mounts?: Record<string, string | { writable: string }>;
};

/** overlayfs cannot stack on a host's overlay root, so every directory that receives data is a real one. */
export const realDirectories = ['var', 'home', 'root', 'srv', 'mnt'];

export const searchPath = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';

// No SYS_BOOT, SYS_MODULE, SYS_RAWIO or SYS_TIME: the kernel is shared with this machine.
const capabilities = `CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE
  NET_ADMIN NET_RAW IPC_LOCK SYS_CHROOT SYS_PTRACE SYS_ADMIN SYS_NICE MKNOD AUDIT_WRITE SETFCAP`
  .split(/\s+/)
  .map((name) => `CAP_${name}`);

const virtual = (type: string, destination: string, ...options: string[]) => ({
  type,
  source: type,
  destination,
  options,
});
const bind = (source: string, destination: string, mode: 'ro' | 'rw') => ({
  source,
  destination,
  options: ['bind', mode],
});

/** The OCI runtime configuration that boots systemd. */
export function runtimeSpec(lab: string, name: string, directory: string, options: HostOptions) {
  return {
    ociVersion: '1.0.2',
    hostname: options.hostname ?? name,
    root: { path: 'rootfs' },
    process: {
      user: { uid: 0, gid: 0 },
      cwd: '/',
      // The variable is not in `env`, because every command that runs in the host inherits that.
      args: ['env', 'container=lab', '/sbin/init'],
      env: [`PATH=${searchPath}`],
      capabilities: { bounding: capabilities, effective: capabilities, permitted: capabilities },
    },
    mounts: [
      virtual('proc', '/proc'),
      virtual('tmpfs', '/dev', 'nosuid', 'mode=755'),
      virtual('devpts', '/dev/pts', 'newinstance', 'ptmxmode=0666', 'mode=0620', 'gid=5'),
      virtual('tmpfs', '/dev/shm', 'nosuid', 'nodev', 'mode=1777'),
      virtual('mqueue', '/dev/mqueue'),
      virtual('sysfs', '/sys', 'ro'),
      virtual('cgroup', '/sys/fs/cgroup', 'nosuid', 'noexec', 'nodev'),
      virtual('tmpfs', '/run', 'mode=755'),
      ...realDirectories.map((path) => bind(join(directory, 'disk', path), `/${path}`, 'rw')),
      bind(dirname(slipwayBinary), '/opt/lab/dist', 'ro'),
      ...Object.entries(options.mounts ?? {}).map(([path, from]) =>
        typeof from === 'string' ? bind(from, path, 'ro') : bind(from.writable, path, 'rw'),
      ),
    ],
    linux: {
      // The path is relative, so that the limits of the process that started a host also apply to the host.
      cgroupsPath: `slipway-lab.${lab}.${name}`,
      namespaces: [
        ...['pid', 'ipc', 'uts', 'mount', 'cgroup'].map((type) => ({ type })),
        { type: 'network', path: `/run/netns/${name}` },
      ],
      resources: {
        // Privileged containers request every device.
        devices: [{ allow: Boolean(options.docker), access: 'rwm' }],
        memory: options.memoryMb ? { limit: options.memoryMb * 2 ** 20 } : undefined,
        cpu: options.cpus ? { quota: options.cpus * 100_000, period: 100_000 } : undefined,
      },
      readonlyPaths: ['/proc/sys/kernel', '/proc/sys/vm', '/proc/sys/fs', '/proc/sysrq-trigger'],
    },
  };
}
