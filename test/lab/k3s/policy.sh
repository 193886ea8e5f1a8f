#!/usr/bin/env bash
# policy.sh OUT LAYERS MODULE: the /etc/selinux of LAYERS, given topmost first as A:B, with the CIL text MODULE built in.
set -euo pipefail
scratch=$(mktemp -d "$1.XXXXXX")
root=$scratch/root
mkdir "$root" "$scratch/upper" "$scratch/work"
trap 'umount "$root"; rm -rf --one-file-system "$scratch"' EXIT
mount -t overlay overlay -o "lowerdir=$2,upperdir=$scratch/upper,workdir=$scratch/work,volatile" "$root"

printf '%s\n' "$3" >"$root/k3s.cil"
chroot "$root" semodule --noreload --install /k3s.cil
# sshd runs as kernel_t, and an enforcing one refuses a login for which it finds no context.
echo 'unconfined_r:unconfined_t:s0' >"$root/etc/selinux/default/contexts/failsafe_context"
cp -a "$root/etc/selinux/." "$1"
chmod 755 "$1"
