#!/bin/sh
# Installs what the tests and the demo need: npm's packages always, and Debian's when run as root.
# With --vm, also what the VM tests need.
set -eu
cd "$(dirname "$0")/../.."

{ npm ls --depth=0 && node_modules/.bin/bun --version; } >/dev/null 2>&1 || npm ci --no-progress

[ "$(id -u)" = 0 ] && [ "$(uname)" = Linux ] || exit 0
if [ "$(cat /proc/sys/fs/inotify/max_user_instances)" -lt 512 ]; then
  echo 'If a host reports "too many open files", run: sysctl fs.inotify.max_user_instances=1024'
fi
command -v apt-get >/dev/null || exit 0
needs='runc:runc debootstrap:debootstrap ip:iproute2 shellcheck:shellcheck openssl:openssl curl:curl git:git zsh:zsh fish:fish bzip2:bzip2 unzip:unzip'
[ "${1:-}" != --vm ] || needs="$needs qemu-system-x86_64:qemu-system-x86 mkfs.ext4:e2fsprogs ssh:openssh-client"
set --
for need in $needs; do
  command -v "${need%:*}" >/dev/null || set -- "$@" "${need#*:}"
done
[ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || set -- "$@" debian-archive-keyring
[ $# -gt 0 ] || exit 0

echo "Installing $*"
# One unreachable third-party source fails the update, though Debian's own lists arrived.
apt-get update -qq || true
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >/dev/null
