#!/bin/sh
# The lab's hosts cannot load a module or raise a limit, so this machine's kernel has to come with both.
set -eu

# The kernel loads every other module on demand. Without this one, a pod cannot reach a Service on its own node.
if [ ! -e /proc/sys/net/bridge ]; then
  echo 'Loading the module br_netfilter, which stays until the next boot'
  # The lab says what is missing when it starts.
  modprobe br_netfilter || true
fi

if [ "$(cat /proc/sys/fs/inotify/max_user_instances)" -lt 512 ]; then
  echo 'If a host reports "too many open files", run: sysctl fs.inotify.max_user_instances=1024'
fi
