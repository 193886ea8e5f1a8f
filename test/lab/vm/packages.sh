#!/usr/bin/env bash
# packages.sh OUT LAYERS PACKAGE...: what installing Debian's packages changes in LAYERS, given topmost first as A:B.
set -euo pipefail
scratch=$(mktemp -d "$1.XXXXXX")
root=$scratch/root
mkdir "$root" "$scratch/work"
trap 'umount -R "$root"; rm -rf --one-file-system "$scratch"' EXIT
mount -t overlay overlay -o "lowerdir=$2,upperdir=$1,workdir=$scratch/work,volatile" "$root"

mount -t proc -o ro proc "$root/proc"
mount -t tmpfs tmpfs "$root/run"
for path in etc/resolv.conf etc/hosts; do
  [ -e "$root/$path" ] || touch "$root/$path"
  mount --bind -o ro "/$path" "$root/$path"
done
# No package may start its service on this machine.
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"

apt() { DEBIAN_FRONTEND=noninteractive LC_ALL=C TMPDIR=/tmp chroot "$root" apt-get -qq "$@"; }
apt update
apt install -y --no-install-recommends "${@:3}"
rm -rf "$root"/{usr/sbin/policy-rc.d,var/cache/apt/*,var/lib/apt/lists/*}
