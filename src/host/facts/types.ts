/** The user on whose behalf Slipway runs. Under sudo, this is the user who ran the command. */
export interface User {
  name: string;
  uid: number;
  gid: number;
  home: string;
}

/** The daemon that Docker or Podman is set to use. */
export interface Daemon {
  address?: string;
  /** The Docker context or Podman connection, unless a variable sets the address. */
  context?: string;
  /** The daemon's ID, which is the same at each of its addresses. */
  id?: string;
}

export interface ContainerRuntime {
  program: 'docker' | 'podman';
  /** For a `remote` daemon, nothing else is detected. */
  state: 'running' | 'stopped' | 'forbidden' | 'remote';
  daemon?: Daemon;
  /** Slipway runs in a container, and the daemon runs on that container's host. */
  isOutside?: boolean;
  rootless: boolean;
  /** The error message, if the daemon did not respond. */
  problem?: string;
  version?: string;
  /** Containers run under another kernel, as with Docker Desktop, so the values below apply instead of the host's. */
  inVm?: boolean;
  /** The runtime is Docker Desktop. */
  desktop?: boolean;
  cpus?: number;
  memoryMb?: number;
  cgroupVersion?: 1 | 2;
  dataRoot?: string;
}

export interface Disk {
  /** The directory that was inspected. It may not exist yet. */
  path: string;
  mount: string;
  fsType: string;
  /** These are undefined if they cannot be measured. */
  totalMb?: number;
  freeMb?: number;
  /** This is undefined on a file system that allocates inodes dynamically. */
  inodes?: { total: number; free: number };
  /** The file system is XFS, formatted with ftype=0. */
  lacksFileTypes?: boolean;
}

/** `state` is written for as long as k3s runs, and `setup` only by an install. */
export type DirectoryUse = 'binary' | 'programs' | 'images' | 'pods' | 'volumes' | 'state' | 'setup';

export interface Directory {
  path: string;
  use: DirectoryUse;
  mount: string;
  /** Which of the options `ro`, `noexec` and `nosuid` the mount has. */
  options: string[];
  /** Why the directory cannot be created. */
  obstacle?: string;
  /** The directory, or its nearest existing parent, if this user cannot write there. */
  unwritable?: string;
  /** The directory, or a parent, that a user other than root can change. */
  openToOthers?: string;
}

export interface Guards {
  securityAgents: string[];
  /**
   * This is set only if fapolicyd denies unknown binaries. `allowed` lists path prefixes, and is undefined if the rules
   * cannot be read.
   */
  fapolicyd?: { allowed?: string[] };
  /** NetworkManager's nm-cloud-setup is enabled. */
  hasCloudSetup: boolean;
}

export interface Address {
  interface: string;
  address: string;
  prefix: number;
  /** From DHCP, so it may change. */
  leased?: boolean;
  /** An IPv6 privacy address, or a deprecated address. */
  temporary?: boolean;
}

export interface Route {
  /** A range; `0.0.0.0/0` or `::/0` for a default route. */
  to: string;
  interface: string;
  /** A default route from a router advertisement, which the kernel keeps only while forwarding is off. */
  advertised?: boolean;
}

export interface Network {
  addresses: Address[];
  /** Default routes are in the order in which the kernel prefers them. */
  routes: Route[];
  hasIpv6DefaultRoute: boolean;
  /** The IPv4 addresses on lo other than its own, as on a host that announces them by BGP. */
  onLoopback?: string[];
  /** Each resolver file that exists, with its name servers. */
  resolvers: Record<string, string[]>;
  /** The proxy in the environment, without its credentials. */
  proxy?: string;
}

export interface Listener {
  protocol: 'tcp' | 'udp';
  port: number;
  /** This is known only for this user's processes, unless the user is root. */
  owner?: { pid: number; name: string; unit?: string };
}

/** Incoming traffic from a range, to one port or to all ports. */
export interface Opening {
  from: string;
  port?: number;
  protocol?: 'tcp' | 'udp';
}

export interface Firewall {
  program: 'ufw' | 'firewalld';
  /** This is undefined if this user cannot read the rules. */
  rules?: (Opening & { allows: boolean })[];
}

/** `installed`: on disk and not loaded. `unknown`: the running kernel has no module list here. */
export type ModuleState = 'loaded' | 'built-in' | 'installed' | 'missing' | 'unknown';
export type ModuleName = 'overlay' | 'br_netfilter' | 'vxlan' | 'wireguard';

export interface Kernel {
  release: string;
  controllers: string[];
  /** The controllers that this user's own services may use. */
  delegated?: string[];
  modules: Record<ModuleName, ModuleState>;
  /** `locked` means that even root cannot change the value from here. */
  /** `atBoot` is the sysctl.d file that sets the value last, in the order of file names. */
  sysctls: Record<string, { value: number; locked: boolean; atBoot?: { file: string; value: number } }>;
  /** For each module whose loading is disabled, the file or sysctl that disables it. */
  forbiddenBy?: Partial<Record<ModuleName, string>>;
  /** Modules for the pod network that this kernel was built without. */
  missingForPods?: string[];
  /** /lib/modules has only other kernels, as after an upgrade without a reboot. */
  isReplaced?: boolean;
  /** The last sysctl.d file that sets IPv4 forwarding, if that file disables it. */
  forwardingOffIn?: string;
  hasKmsg: boolean;
  /** The Raspberry Pi boot file that the firmware reads. */
  bootLine?: { path: string; text: string };
  /** A mount whose line in /proc/mounts has too many fields. */
  malformedMount?: string;
  zfsVersion?: string;
  iptablesVersion?: string;
}

export interface Selinux {
  mode: 'enforcing' | 'permissive';
  hasK3sPolicy: boolean;
  hasContainerPolicy: boolean;
}

export interface EnclosingContainer {
  /** `lxc`, `docker`, `podman`, or what its manager calls itself. */
  type: string;
  unprivileged: boolean;
  /** Whether the container can create namespaces. Only root can detect this. */
  nesting?: boolean;
}

/** The facts about a host. They are plain data, so that any host can be used as a test fixture. */
export interface HostFacts {
  hostname: string;
  os: 'linux' | 'darwin';
  /** From os-release: `ubuntu`, `24.04`, `Ubuntu 24.04.1 LTS`. */
  release: { id: string; like: string[]; version: string; name: string };
  arch: 'amd64' | 'arm64';
  /** The CPU and memory values respect any cgroup limit. */
  cpus: number;
  memoryMb: number;
  init: 'systemd' | 'openrc' | 'none';
  /** `sudo`: not root, but able to become it. */
  privilege: 'root' | 'sudo' | 'none';
  user: User;
  cgroupVersion?: 1 | 2;
  /** This is undefined if neither Docker nor Podman is installed. */
  runtime?: ContainerRuntime;
  /** This is undefined for a server. */
  personal?: 'laptop' | 'desktop';
  hypervisor?: string;
  cloud?: string;
  container?: EnclosingContainer;
  wsl?: 1 | 2;
  ci?: string;
  /** The model of a Raspberry Pi. */
  raspberryPi?: string;
  /** The cluster tools and their helper binaries that are installed. */
  tools: string[];
  /** The role in which k3s is installed here, by anyone. */
  k3sRole?: 'server' | 'worker';
  /** The disks that contain k3s's data, the local volumes and the container runtime's data. */
  disks: { data: Disk; volumes: Disk; runtime?: Disk };
  /** The next three fields are undefined on macOS. */
  directories?: Directory[];
  guards?: Guards;
  /** The addresses of localhost in /etc/hosts, and the resolver's search domains. */
  names?: { localhost: string[]; search: string[] };
  network: Network;
  /** The listeners on the ports that a cluster may need. */
  listeners: Listener[];
  /** This is undefined if no firewall blocks incoming traffic. */
  firewall?: Firewall;
  /**
   * The iptables rule that rejects other incoming traffic. It is read only as root, on a host without k3s or another
   * firewall.
   */
  closingRule?: string;
  /** This is undefined on macOS. */
  kernel?: Kernel;
  /** This is undefined if SELinux is disabled. */
  selinux?: Selinux;
}
