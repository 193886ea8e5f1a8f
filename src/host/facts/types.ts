/** The person for whom Slipway runs: under sudo, the one who typed the command. */
export interface User {
  name: string;
  uid: number;
  gid: number;
  home: string;
}

export interface ContainerRuntime {
  program: 'docker' | 'podman';
  state: 'running' | 'stopped' | 'forbidden';
  rootless: boolean;
}

/** What is known of a host. Plain data, so that any host can be a fixture. */
export interface HostFacts {
  hostname: string;
  os: 'linux' | 'darwin';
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
}
