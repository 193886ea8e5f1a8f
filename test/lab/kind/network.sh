#!/bin/bash
# Stands in for kindnet: gives this node's pods their range, and routes to the pods of the other nodes.
set -euo pipefail
pod_subnet=$(sed -n 's/^ *podSubnet: *//p' /kind/kubeadm.conf | tr -d '"')

configure() {
  local masquerade=(POSTROUTING -t nat -s "$1" ! -d "$pod_subnet" -j MASQUERADE)
  iptables -w -C "${masquerade[@]}" 2>/dev/null || iptables -w -A "${masquerade[@]}"
  mkdir -p /etc/cni/net.d
  cat >/run/kindnet.json <<JSON
{"cniVersion": "0.3.1", "name": "kindnet", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "dataDir": "/run/cni-ipam-state",
    "routes": [{"dst": "0.0.0.0/0"}], "ranges": [[{"subnet": "$1"}]]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
JSON
  cmp -s /run/kindnet.json /etc/cni/net.d/10-kindnet.conflist || cp /run/kindnet.json /etc/cni/net.d/10-kindnet.conflist
}

kubectl --kubeconfig /etc/kubernetes/kubelet.conf get nodes --watch -o \
  jsonpath='{.metadata.name} {.status.addresses[?(@.type=="InternalIP")].address} {.spec.podCIDR}{"\n"}' |
  while read -r node address range; do
    [ -n "$range" ] || continue
    if [ "$node" = "$HOSTNAME" ]; then configure "$range"; else ip route replace "$range" via "$address"; fi
  done
