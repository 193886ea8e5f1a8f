#!/usr/bin/env bash
# Unpacks qemu-user and arm64's C library into FOLDER. Installing them would register qemu with this machine's kernel.
set -euo pipefail
cd "$1"
mkdir -p lists/partial
apt=(apt-get -qq -o "Dir::State::lists=$PWD/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=)
# One unreachable third-party source fails the update, though Debian's own lists arrived.
"${apt[@]}" update || true
"${apt[@]}" download qemu-user-static libc6-arm64-cross
# From Debian 13 on, the first of them is only links to this one.
if dpkg-deb --field qemu-user-static_*.deb Depends | grep -q qemu-user; then "${apt[@]}" download qemu-user; fi
for package in ./*.deb; do dpkg-deb --extract "$package" .; done
rm -r lists ./*.deb
