#!/bin/bash
# PID 1 of a kind node until it starts systemd. It does what kind expects of a node image's entrypoint.
set -euo pipefail

# A privileged container could write the settings of the kernel that it shares with this machine.
for path in /proc/sys/{kernel,vm,fs} /proc/sysrq-trigger; do
  if [ -e "$path" ]; then mount --bind -o ro "$path" "$path"; fi
done
mount -o remount,bind,ro /sys
/opt/lab/bin/prepare-for-kubelet
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\nDefaultEnvironment="HTTP_PROXY=%s" "HTTPS_PROXY=%s" "NO_PROXY=%s"\n' \
  "${HTTP_PROXY:-}" "${HTTPS_PROXY:-}" "${NO_PROXY:-}" >/etc/systemd/system.conf.d/proxy-default-environment.conf

# Docker's resolver listens on loopback, where no pod can reach it: offer it at the gateway's address.
read -r _ _ gateway _ < <(ip -4 route show default)
echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
for protocol in udp tcp; do
  resolver=$(ss -Hln "--$protocol" src 127.0.0.11 | awk '{print $4}')
  for chain in OUTPUT PREROUTING; do
    iptables -t nat -A $chain -d "$gateway" -p $protocol --dport 53 -j DNAT --to-destination "$resolver"
  done
done
resolv=$(sed "s/^nameserver .*/nameserver $gateway/" /etc/resolv.conf)
echo "$resolv" >/etc/resolv.conf

# Docker may hand out another address after a restart.
address=$(ip -4 -o address show eth0 | awk '{sub("/.*", "", $4); print $4}')
previous=$(cat /kind/address 2>/dev/null || echo "$address")
echo "$address" >/kind/address
if [ "$previous" != "$address" ]; then
  for file in /etc/kubernetes/{manifests/*.yaml,*.conf} /kind/kubeadm.conf /var/lib/kubelet/kubeadm-flags.env; do
    if [ -f "$file" ]; then sed -i "s/\b${previous//./\\.}\b/$address/g" "$file"; fi
  done
  if [ -f /etc/kubernetes/pki/apiserver.crt ]; then
    rm /etc/kubernetes/pki/apiserver.{crt,key}
    kubeadm init phase certs apiserver --config /kind/kubeadm.conf
  fi
fi

# With cgroup v2, a group that has processes cannot hand controllers on, so kind's commands must not join the top one.
# Once it hands them on, Docker puts those commands beside this process.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir -p /sys/fs/cgroup/init.scope
  echo $$ >/sys/fs/cgroup/init.scope/cgroup.procs
  sed 's/[a-z_]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi

# kind waits for this line, or for one that systemd prints only to a console.
echo 'detected cgroup v1'
exec /sbin/init
