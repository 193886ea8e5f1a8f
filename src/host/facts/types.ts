/** The person for whom Slipway runs: under sudo, the one who typed the command. */
export interface User {
  name: string;
  uid: number;
  gid: number;
  home: string;
}

/** The daemon that Docker or Podman is set to use. */
export interface Daemon {
  address?: string;
  /** Docker's context or Podman's connection, unless a variable gives the address. */
  context?: string;
  /** The same at each of its addresses. */
  id?: string;
}

export interface ContainerRuntime {
  program: 'docker' | 'podman';
  /** Nothing more is known of a daemon on another machine. */
  state: 'running' | 'stopped' | 'forbidden' | 'remote';
  daemon?: Daemon;
  /** Slipway is in a container, and the daemon is that of the container's host. */
  isOutside?: boolean;
  rootless: boolean;
  /** What it said when it did not answer. */
  problem?: string;
  version?: string;
  /** Its containers run under another kernel, as with Docker Desktop, so the figures below count. */
  inVm?: boolean;
  /** It is Docker Desktop. */
  desktop?: boolean;
  cpus?: number;
  memoryMb?: number;
  cgroupVersion?: 1 | 2;
  dataRoot?: string;
}

export interface Disk {
  /** The directory that was asked about. It need not exist yet. */
  path: string;
  mount: string;
  fsType: string;
  /** Left out where they cannot be measured. */
  totalMb?: number;
  freeMb?: number;
  /** Left out on a file system that makes them as it needs them. */
  inodes?: { total: number; free: number };
  /** XFS that was made with ftype=0. */
  lacksFileTypes?: boolean;
}

/** `state` is written for as long as k3s runs, and `setup` only by an install. */
export type DirectoryUse = 'binary' | 'programs' | 'images' | 'pods' | 'volumes' | 'state' | 'setup';

export interface Directory {
  path: string;
  use: DirectoryUse;
  mount: string;
  /** Those of `ro`, `noexec` and `nosuid` that the mount has. */
  options: string[];
  /** Why it cannot be made. */
  obstacle?: string;
  /** It, or its nearest parent that exists, if this user may not write there. */
  unwritable?: string;
  /** It, or a parent, that someone other than root may change. */
  openToOthers?: string;
}

export interface Guards {
  securityAgents: string[];
  /** Left out unless it denies unknown programs. `allowed` are path prefixes, left out if its rules cannot be read. */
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
  /** An IPv6 address for privacy, or one that is on its way out. */
  temporary?: boolean;
}

export interface Route {
  /** A range; `0.0.0.0/0` or `::/0` for a default route. */
  to: string;
  interface: string;
  /** A default route that the kernel has from a router, and keeps only while it does not forward. */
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
  /** Known for this user's own processes, and to root. */
  owner?: { pid: number; name: string; unit?: string };
}

/** Incoming traffic from a range: to one port, or else to any. */
export interface Opening {
  from: string;
  port?: number;
  protocol?: 'tcp' | 'udp';
}

export interface Firewall {
  program: 'ufw' | 'firewalld';
  /** Left out when this user may not read them. */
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
  /** `locked`: not even root can change it from here. */
  /** `atBoot` is the last of the files in sysctl.d to set it, by name. */
  sysctls: Record<string, { value: number; locked: boolean; atBoot?: { file: string; value: number } }>;
  /** What forbids loading each of those modules, where something does. */
  forbiddenBy?: Partial<Record<ModuleName, string>>;
  /** Modules for the pod network that this kernel was built without. */
  missingForPods?: string[];
  /** /lib/modules has only other kernels, as after an upgrade without a reboot. */
  isReplaced?: boolean;
  /** The file in sysctl.d that has the last word on IPv4 forwarding, if it turns it off. */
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
  /** Whether it may make namespaces of its own. Only root can find out. */
  nesting?: boolean;
}

/** What is known of a host. Plain data, so that any host can be a fixture. */
export interface HostFacts {
  hostname: string;
  os: 'linux' | 'darwin';
  /** From os-release: `ubuntu`, `24.04`, `Ubuntu 24.04.1 LTS`. */
  release: { id: string; like: string[]; version: string; name: string };
  arch: 'amd64' | 'arm64';
  /** Within any cgroup limit. */
  cpus: number;
  memoryMb: number;
  init: 'systemd' | 'openrc' | 'none';
  /** `sudo`: not root, but able to become it. */
  privilege: 'root' | 'sudo' | 'none';
  user: User;
  cgroupVersion?: 1 | 2;
  /** Left out when neither is installed. */
  runtime?: ContainerRuntime;
  /** Left out for a server. */
  personal?: 'laptop' | 'desktop';
  hypervisor?: string;
  cloud?: string;
  container?: EnclosingContainer;
  wsl?: 1 | 2;
  ci?: string;
  /** The model of a Raspberry Pi. */
  raspberryPi?: string;
  /** Those of the cluster tools and their helpers that are installed. */
  tools: string[];
  /** The role in which k3s is installed here, by anyone. */
  k3sRole?: 'server' | 'worker';
  /** Where k3s's data, local volumes and the container runtime's data lie. */
  disks: { data: Disk; volumes: Disk; runtime?: Disk };
  /** These three are left out on macOS. */
  directories?: Directory[];
  guards?: Guards;
  /** The addresses that /etc/hosts gives localhost, and the resolver's search domains. */
  names?: { localhost: string[]; search: string[] };
  network: Network;
  /** On the ports that a cluster may want. */
  listeners: Listener[];
  /** Left out when none turns incoming traffic away. */
  firewall?: Firewall;
  /** Read only as root, on a host with no k3s and no other firewall. */
  closingRule?: string;
  /** Left out on macOS. */
  kernel?: Kernel;
  /** Left out when it is off. */
  selinux?: Selinux;
}
