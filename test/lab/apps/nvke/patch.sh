#!/usr/bin/env bash
# shellcheck source=test/lab/apps/nvke/common.sh
. /srv/nvke/common.sh
[[ $# == 2 && $1 == --kubeconfig ]] || die "bad arguments: $*"
kubeconfig=$2
called patch
kube get csidriver csi.spiffe.io >/dev/null || die 'the deploy path must come first'
for provider in capi capi-kubeadm-bootstrap capi-kubeadm-control-plane; do
  kube -n "$provider-system" patch deployment "$provider-controller-manager" --type strategic \
    --patch '{"spec":{"template":{"spec":{"volumes":[{"name":"spiffe","csi":{"driver":"csi.spiffe.io"}}]}}}}'
done
echo 'skip capd-system/capd-controller-manager (not installed)'
