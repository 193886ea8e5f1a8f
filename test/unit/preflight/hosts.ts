import { type Fixture, merge, routes } from './machine.ts';

export const file = (path: string, text: string | undefined): Fixture => ({ files: { [path]: text } });
const dmi = (name: string, text: string) => file(`/sys/class/dmi/id/${name}`, `${text}\n`);
const installed = (program: string): Fixture => ({ programs: { [program]: {} } });

export const release = (id: string, like = '') =>
  file('/etc/os-release', `PRETTY_NAME="${id} 1"\nID=${id}\nID_LIKE="${like}"\nVERSION_ID="1"\n`);

export const modules = (kernelRelease: string, ...names: string[]): Fixture => ({
  kernelRelease,
  files: { [`/lib/modules/${kernelRelease}/modules.dep`]: names.map((name) => `kernel/${name}.ko.zst:\n`).join('') },
});

export const dataOn = (fsType: string) =>
  file('/proc/self/mountinfo', `1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 / /var/lib/rancher rw - ${fsType} x rw\n`);

export const server = merge(
  release('ubuntu', 'debian'),
  routes('0.0.0.0/0 eth0', '10.0.1.0/24 eth0'),
  modules('6.8.0-51-generic', 'overlay', 'br_netfilter', 'vxlan', 'wireguard'),
  {
    addresses: ['eth0 10.0.1.20/24'],
    disks: { '*': [80, 60] },
    files: {
      '/run/systemd/system': '',
      '/dev/kmsg': '',
      '/var/lib/rancher': '',
      '/etc/resolv.conf': 'nameserver 10.0.1.2\n',
      '/etc/hosts': '127.0.0.1 localhost\n::1 localhost ip6-localhost\n',
      '/etc/group': 'root:x:0:\nsudo:x:27:ana\n',
      '/proc/self/cgroup': '0::/user.slice/session-1.scope\n',
      '/proc/self/mountinfo': '1 0 8:1 / / rw - ext4 /dev/sda1 rw\n',
      '/proc/sys/fs/inotify/max_user_instances': '128\n',
      '/proc/sys/fs/inotify/max_user_watches': '1048576\n',
      '/sys/fs/cgroup/cgroup.controllers': 'cpuset cpu io memory pids\n',
    },
  },
);

const cgroupV1: Fixture = {
  files: {
    '/sys/fs/cgroup/cgroup.controllers': undefined,
    '/sys/fs/cgroup/memory/memory.limit_in_bytes': '9223372036854771712\n',
    '/sys/fs/cgroup/cpu/cpu.cfs_quota_us': '-1\n',
    '/sys/fs/cgroup/cpu/cpu.cfs_period_us': '100000\n',
    '/proc/cgroups': '#subsys_name hierarchy num_cgroups enabled\ncpuset 2 1 1\ncpu 3 1 1\nmemory 4 1 1\npids 5 1 1\n',
  },
};

const ana: Fixture = { isRoot: false, user: { name: 'ana', uid: 1000, gid: 1000, home: '/home/ana' } };
export const admin = merge(ana, { groups: [1000, 27] }, installed('sudo'));
const sudoSays = (stderr: string) => merge(ana, { programs: { 'sudo -n -v': { code: 1, stderr } } });
const guest = sudoSays('Sorry, user ana may not run sudo on web-1.\n');

export function docker(info = {}): Fixture {
  const usual = {
    ServerVersion: '27.3.1',
    KernelVersion: '6.8.0-51-generic',
    NCPU: 4,
    MemTotal: 8e9,
    CgroupVersion: '2',
    DockerRootDir: '/var/lib/docker',
  };
  return { programs: { 'docker info': { stdout: JSON.stringify({ ...usual, ...info }) } } };
}

const dockerSays = (stderr: string): Fixture => ({ programs: { 'docker info': { code: 1, stderr } } });
const desktop = (info = {}) => docker({ OperatingSystem: 'Docker Desktop', KernelVersion: '6.10-linuxkit', ...info });

const podman = (cgroupVersion: string): Fixture => ({
  programs: {
    'podman info': {
      stdout: JSON.stringify({
        host: { cpus: 4, memTotal: 8e9, cgroupVersion, kernel: '6.8.0-51-generic', security: { rootless: true } },
        store: { graphRoot: '/home/ana/.local/share/containers/storage' },
        version: { Version: '5.4.2' },
      }),
    },
  },
});

const mac = merge(sudoSays('sudo: a password is required\n'), {
  os: 'darwin',
  arch: 'arm64',
  kernelRelease: '24.1.0',
  addresses: ['en0 192.168.1.4/24'],
  disks: { '*': [500, 300] },
});
const laptop = merge(server, admin, dmi('chassis_type', '10'));
const wsl = merge(server, admin, { kernelRelease: '5.15.167.4-microsoft-standard-WSL2' });
const selinux = file('/sys/fs/selinux/enforce', '1');
const delegated = (controllers: string) =>
  file('/sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/cgroup.controllers', controllers);

export const HOSTS = {
  awsVm: merge(server, dmi('sys_vendor', 'Amazon EC2'), file('/proc/cpuinfo', 'flags\t: fpu hypervisor sse4_2\n')),
  azureLinux: merge(
    server,
    release('azurelinux'),
    selinux,
    dmi('chassis_asset_tag', '7783-7084-3265-9085-8269-3286-77'),
  ),
  smallVps: merge(server, dmi('sys_vendor', 'QEMU'), routes('0.0.0.0/0 eth0', '203.0.113.0/24 eth0'), {
    cpus: 1,
    memoryMb: 960,
    addresses: ['eth0 203.0.113.10/24'],
  }),
  tinyVps: merge(server, { cpus: 1, memoryMb: 230 }),
  rocky8: merge(server, release('rocky', 'rhel centos fedora'), cgroupV1, selinux, {
    programs: { 'iptables --version': { stdout: 'iptables v1.8.4 (nf_tables)\n' } },
  }),
  alpine: merge(server, release('alpine'), file('/run/systemd/system', undefined), file('/run/openrc', '')),
  raspberryPi: merge(server, {
    arch: 'arm64',
    memoryMb: 3790,
    files: {
      '/proc/device-tree/model': 'Raspberry Pi 4 Model B Rev 1.4\0',
      '/sys/fs/cgroup/cgroup.controllers': 'cpuset cpu io pids\n',
      '/boot/firmware/cmdline.txt': 'console=tty1 rootwait\n',
    },
  }),
  proxmoxLxc: merge(server, dmi('chassis_type', '10'), installed('unshare'), {
    cpus: 32,
    memoryMb: 128_000,
    files: {
      '/run/systemd/container': 'lxc\n',
      '/proc/self/uid_map': '         0     100000      65536\n',
      '/dev/kmsg': undefined,
      '/sys/fs/cgroup/memory.max': `${2 ** 32}\n`,
      '/sys/fs/cgroup/user.slice/memory.max': 'max\n',
      '/sys/fs/cgroup/cpu.max': '150000 100000\n',
    },
  }),
  serverWithSudoPassword: merge(server, sudoSays('sudo: a password is required\n'), docker()),
  serverWithoutSudo: merge(server, guest, docker()),
  serverWithNothing: merge(server, guest),
  laptop: merge(laptop, docker()),
  laptopWithK3d: merge(laptop, docker(), installed('k3d')),
  laptopWithoutDocker: laptop,
  laptopUnderSudo: merge(laptop, docker(), { isRoot: true }),
  wsl2: merge(wsl, desktop(), file('/run/systemd/system', undefined), file('/run/systemd/container', 'wsl\n')),
  wsl1: merge(wsl, docker(), { kernelRelease: '4.4.0-19041-Microsoft' }),
  appleSiliconMac: merge(mac, desktop()),
  intelMac: merge(mac, { arch: 'amd64' }, docker({ KernelVersion: '6.8.0-colima', NCPU: 1, MemTotal: 2e9 })),
  macWithDockerStopped: merge(mac, dockerSays('Cannot connect to the Docker daemon. Is the docker daemon running?')),
  ciRunner: merge(server, admin, docker(), { env: { CI: 'true', GITHUB_ACTIONS: 'true' } }),
  devContainer: merge(server, admin, docker(), file('/.dockerenv', ''), file('/run/systemd/system', undefined)),
  rootlessPodman: merge(server, guest, podman('v2'), delegated('cpu memory pids')),
  rootlessPodmanUndelegated: merge(server, guest, podman('v2'), delegated('memory pids')),
  rootlessPodmanOnV1: merge(server, guest, podman('v1'), cgroupV1),
};
