import { must } from '../process.ts';
import { layer, once, scriptLayer } from './cache.ts';

const packages = `
  systemd systemd-sysv dbus iproute2 iptables conntrack containerd runc containernetworking-plugins curl
  ca-certificates procps sudo kmod openssh-server openssl busybox-static etcd-server docker.io docker-cli kind
  nodejs openssh-client docker-registry prometheus git nftables ufw jq xz-utils zstd e2fsprogs tmux etcd-client
  util-linux`
  .trim()
  .split(/\s+/);

export const debianLayer = () =>
  layer('debian', packages, (directory) =>
    must(['unshare', '--mount', 'debootstrap', '--variant=minbase', `--include=${packages}`, 'trixie', directory]),
  );

/** The root file system of a plain host. */
export const baseLayer = once(async () => scriptLayer('base', 'build/base.sh', [await debianLayer()]));

/** What a host with Docker has on top of the base. */
export const dockerLayer = once(async () => scriptLayer('docker', 'build/docker.sh', [await baseLayer()]));

/** The lab's CA, and a certificate for *.lab.test. Hosts see only its `public` directory. */
export const certificatesLayer = once(() => scriptLayer('certificates', 'build/certificates.sh'));
