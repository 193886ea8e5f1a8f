#!/bin/sh
# Tests real clusters with the real charts, from install to uninstall. It changes this machine: use a disposable VM.
set -eu

usage() {
  echo 'usage: scripts/test-real.sh --disposable [k3s] [k3d] [kind] [minikube]' >&2
  echo 'It installs and erases clusters on this machine. See docs/testing.md.' >&2
  exit 64
}
fail() { echo "FAILED: $1" >&2 && exit 1; }

[ "${1:-}" = --disposable ] || usage
shift
[ $# -gt 0 ] || set -- k3s k3d kind minikube
for type; do
  case $type in k3s | k3d | kind | minikube) ;; *) usage ;; esac
done

slipway=${SLIPWAY_TEST_BINARY:-$(dirname "$0")/../dist/slipway}
[ -x "$slipway" ] || fail "there is no $slipway: run npm ci && npm run build"
command -v kubectl >/dev/null || fail 'kubectl is needed, as a witness that is independent of Slipway'
[ ! -e /etc/rancher/k3s ] || fail 'this machine already has k3s'
[ -z "$(kubectl config get-contexts -o name)" ] || fail 'this machine already has a kubeconfig context'

# Without a token of the user's own, nothing is sent to PipeOps.
agent=--no-agent
[ -z "${PIPEOPS_TOKEN:-}" ] || agent=--agent
export INSTALL_MONITORING="${INSTALL_MONITORING:-true}"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

stage() { printf '\n== %s: %s\n' "$type" "$1"; }
install_all() { "$slipway" install --cluster-type "$type" --cluster-name "slipway-test-$type" $agent --yes "$@"; }
claims() { kubectl get pvc -A --no-headers -o custom-columns=NAME:.metadata.name,VOLUME:.spec.volumeName; }
workloads() { kubectl get deployments,statefulsets -A --no-headers -o custom-columns=IN:.metadata.namespace; }

for type; do
  stage 'check and install'
  "$slipway" check --cluster-type "$type" $agent --online --fix --yes
  install_all
  kubectl wait --for=condition=Ready nodes --all --timeout=60s
  "$slipway" status

  stage 'a rerun changes nothing'
  install_all --json >"$scratch/rerun.json"
  if grep '"outcome": "changed"' "$scratch/rerun.json"; then fail 'the rerun changed something'; fi

  stage 'uninstall, keeping data'
  claims >"$scratch/claims"
  [ "$INSTALL_MONITORING" != true ] || [ -s "$scratch/claims" ] || fail 'monitoring has no volume'
  "$slipway" uninstall --force --keep-data
  workloads >"$scratch/workloads"
  if grep '^pipeops-' "$scratch/workloads"; then fail 'a workload is left'; fi

  stage 'a reinstall finds the same volumes'
  install_all
  claims | diff "$scratch/claims" - || fail 'the volumes are not those that were kept'
  "$slipway" status

  stage 'remove the cluster'
  kubectl config view --minify --flatten >"$scratch/kubeconfig"
  "$slipway" uninstall --force --uninstall-cluster
  if kubectl --kubeconfig "$scratch/kubeconfig" --request-timeout=5s get nodes 2>/dev/null; then
    fail 'the cluster still answers'
  fi
  [ -z "$(kubectl config get-contexts -o name)" ] || fail 'its kubeconfig context is left'
  echo "PASSED: $type ($agent, monitoring $INSTALL_MONITORING)"
done
