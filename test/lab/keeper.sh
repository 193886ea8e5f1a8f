#!/usr/bin/env bash
# Owns a lab's namespaces and cleans up after it. A lab is alive for as long as its directory is locked.
#
#   keeper.sh keep DIRECTORY tied|detached   run a lab; a tied one ends when standard input closes
#   keeper.sh sweep LABS                  remove what is left of the labs whose keeper was killed
set -euo pipefail

remove() {
  local pattern="*/slipway-lab.${1##*/}.*"
  # A cgroup can be removed only after its last process has exited.
  for _ in $(seq 100); do
    find /sys/fs/cgroup -depth -type d -path "$pattern" -delete 2>/dev/null && break
    sleep 0.1
  done
  rm -rf --one-file-system "$1"
}

keep() {
  local directory=$1 new
  # The directory is locked before it is renamed, so that a sweep cannot mistake it for a dead lab.
  new=$(mktemp -d "${directory%/*}/.new.XXXXXX")
  exec 9<"$new"
  flock 9
  touch "$new/claimed"
  mv -T "$new" "$directory" || { rm -r "$new" && exit 1; }
  trap '' PIPE
  # Every process, mount and interface of the lab is in these namespaces, and is removed when their first process exits.
  unshare --pid --fork --kill-child --mount --net bash "$0" init "$2" || true
  remove "$directory"
}

init() {
  local pid
  read -r pid _ </proc/self/stat
  mount -t proc proc /proc
  mount -t tmpfs tmpfs /run
  ip link set lo up
  for bridge in 0 1; do
    # A bridge with no MAC address of its own uses a port's. That could change when a host is added, and break running
    # hosts.
    ip link add "br$bridge" address "02:00:0a:4d:00:0$bridge" type bridge
    ip link set "br$bridge" up
  done
  for service in 1 2 3 4 5; do ip address add "10.77.0.$service/24" dev br0; done
  ip route add blackhole 10.77.99.0/24
  # There is no uplink. With forwarding on, the bridge rejects such packets immediately, so that hosts do not wait.
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 0 >/proc/sys/net/ipv4/icmp_ratemask
  echo "$pid"
  exec >/dev/null 2>&1
  if [ "$1" = tied ]; then cat; else sleep infinity; fi
  exit
}

sweep() {
  for directory in "$1"/*/; do
    if { flock -n 9 && remove "${directory%/}"; } 2>/dev/null 9<"$directory"; then echo "${directory%/}"; fi
  done
}

case $1 in
  keep) keep "$2" "$3" ;;
  init) init "$2" ;;
  sweep) sweep "$2" ;;
esac
