#!/usr/bin/env bash
# system.sh OUT BASE DEBIAN: the files that make a lab host fit to boot on a kernel of its own.
set -euo pipefail
cd "$1"

# The real program, in the place of the hosts' script.
install -D -t usr/bin "$3/usr/bin/systemd-detect-virt"

# A host masks these units to spare the kernel that it shares. A whiteout takes each mask away.
mkdir -p etc/systemd/system/{multi-user,network-online}.target.wants
for unit in systemd-{sysctl,modules-load,remount-fs,random-seed}; do
  test -L "$2/etc/systemd/system/$unit.service"
  mknod "etc/systemd/system/$unit.service" c 0 0
done
ln -s /usr/lib/systemd/system/systemd-networkd.service etc/systemd/system/multi-user.target.wants/
ln -s /usr/lib/systemd/system/systemd-networkd-wait-online.service etc/systemd/system/network-online.target.wants/

put() { install -D -m 644 /dev/stdin "$1"; }
echo '/dev/vda / ext4 defaults 0 1' | put etc/fstab
printf 'd /run/lab 755\nd /run/lab/pids 1777\n' | put etc/tmpfiles.d/lab.conf
# Every command of a test is a session on one connection.
echo 'MaxSessions 100' | put etc/ssh/sshd_config.d/lab.conf
# The journal of one boot can be read in the next.
mkdir -p var/log/journal

# Emulation is slow, so the initramfs has only what finds the disk.
printf 'MODULES=list\nRESUME=none\n' | put etc/initramfs-tools/conf.d/lab
printf '%s\n' virtio_pci virtio_blk ext4 | put usr/share/initramfs-tools/modules.d/lab
