#!/usr/bin/env bash
# base.sh OUT DEBIAN: turns a fresh Debian into the root file system of a lab host.
set -euo pipefail
root=$1
cp -a "$2/." "$root"
cd "$root"
rm -rf var/cache/apt/* var/lib/apt/lists/* usr/share/{doc,man,locale}/* var/log/journal

# A host must not touch the kernel that it shares with this machine.
chroot . systemctl --root=/ --quiet mask systemd-sysctl systemd-binfmt systemd-modules-load systemd-pstore getty.target \
  proc-sys-fs-binfmt_misc.automount sys-kernel-{config,debug,tracing}.mount sys-fs-fuse-connections.mount \
  dev-hugepages.mount systemd-remount-fs systemd-random-seed tmp.mount e2scrub_reap etcd sshd-keygen
rm -f etc/systemd/system/timers.target.wants/*
# A plain VM runs none of these.
rm -f etc/systemd/system/*.wants/{docker,containerd,prometheus}* etc/rc?.d/*{docker,prometheus}*

# Each host gets an SSH host key of its own.
rm etc/ssh/ssh_host_*
install -D -m 644 /dev/stdin etc/systemd/system/ssh.service.d/host-key.conf <<'UNIT'
[Service]
ExecStartPre=
ExecStartPre=sh -c 'key=/etc/ssh/ssh_host_ed25519_key; [ -e $$key ] || ssh-keygen -q -t ed25519 -N "" -f $$key'
UNIT

# Nor has it Docker or kind. docker.sh puts Docker back.
mkdir -p opt/lab/{bin,docker,dist}
mv usr/bin/kind opt/lab/bin/
for path in usr/{bin,sbin}/docker{,d,-init,-proxy} usr/lib/systemd/system/docker.{service,socket}; do
  if [ -e "$path" ]; then cp -a --parents "$path" opt/lab/docker/ && rm "$path"; fi
done
rm -rf etc/init.d/docker etc/docker var/lib/docker
chroot . groupdel docker

# Each host gets its own copy of /var, so keep it small.
mv var/lib/dpkg usr/lib/dpkg-state
ln -s ../../usr/lib/dpkg-state var/lib/dpkg

chroot . useradd --create-home --shell /bin/bash --password '*' dev
chroot . useradd --create-home --shell /bin/bash --password '*' guest
echo 'dev ALL=(ALL) NOPASSWD: ALL' | install -m 440 /dev/stdin etc/sudoers.d/dev
rm -f etc/resolv.conf
echo 'nameserver 10.77.0.1' >etc/resolv.conf

cat >etc/containerd/config.toml <<'TOML'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "registry.k8s.io/pause:3.10.1"
  restrict_oom_score_adj = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "/etc/cni/net.d"
  [plugins."io.containerd.grpc.v1.cri".registry]
    config_path = "/etc/containerd/certs.d"
TOML

install -m 755 /dev/stdin opt/lab/bin/prepare-for-kubelet <<'SH'
#!/bin/sh -e
# The kubelet insists on these kernel settings: show it private copies, and leave the kernel alone.
mkdir -p /run/lab/sysctl
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  copy=$(mktemp -p /run/lab/sysctl)
  echo "${setting#*=}" >"$copy"
  chmod 644 "$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done
# Readable, and always empty: the real one is the whole machine's log.
rm -f /dev/kmsg
mknod -m 644 /dev/kmsg c 1 3
mount --make-rshared /
SH

install -m 755 /dev/stdin opt/lab/bin/pose-as-vm <<'SH'
#!/bin/sh -e
# systemd has to know that it is in a container, or it would manage the machine's clock and disks. Nobody else does.
rm -f /run/systemd/container
printf 'TERM=linux\0' | install -m 400 /dev/stdin /run/lab/environ
mount --bind /run/lab/environ /proc/1/environ
SH

install -m 755 /dev/stdin usr/bin/systemd-detect-virt <<'SH'
#!/bin/sh
# The real program sees the PID namespace. This one reports a VM, unless a test writes /run/systemd/container.
container=$(cat /run/systemd/container 2>/dev/null || echo none)
found=$container
[ "$found" != none ] || found=kvm
quiet=
for option; do
  case $option in
    -c | --container) found=$container ;;
    -v | --vm) found=kvm ;;
    -r | --chroot | --private-users) found=none ;;
    -q | --quiet) quiet=1 ;;
  esac
done
[ -n "$quiet" ] || echo "$found"
[ "$found" != none ]
SH
