#!/usr/bin/env bash
# Its controllers have no replicas, since the lab has no SPIRE driver for the volume that they are patched with.
# shellcheck source=test/lab/apps/nvke/common.sh
. /srv/nvke/common.sh
kubeconfig=${3:-}
providers='--core cluster-api:v1.13.6 --bootstrap kubeadm:v1.13.6 --control-plane kubeadm:v1.13.6'
[[ $* == "init --kubeconfig $kubeconfig $providers --wait-providers" ]] || die "bad arguments: $*"
called clusterctl
if has_fault rate-limit && [[ -z ${GITHUB_TOKEN:-} ]]; then die 'rate limit for github api has been reached'; fi
if has_fault cert-manager; then die $'Waiting for cert-manager to be available...\nError: context deadline exceeded'; fi

controller() {
  namespace "$1"
  kube -n "$1" create deployment "$2" --image="$3" --replicas=0 --dry-run=client -o yaml | put
}
controller cert-manager cert-manager-webhook quay.io/jetstack/cert-manager-webhook:v1.21.1
for provider in capi capi-kubeadm-bootstrap capi-kubeadm-control-plane; do
  controller "$provider-system" "$provider-controller-manager" registry.k8s.io/cluster-api/manager:v1.13.6
done
put <<'YAML'
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: clusters.cluster.x-k8s.io }
spec:
  group: cluster.x-k8s.io
  scope: Namespaced
  names: { kind: Cluster, plural: clusters }
  versions: [{ name: v1beta2, served: true, storage: true, schema: { openAPIV3Schema: { type: object } } }]
YAML
