#!/usr/bin/env bash
# shellcheck source=test/lab/apps/nvke/common.sh
. /srv/nvke/common.sh
while (($#)); do
  case $1 in
  --sitespec) sitespec=$2 ;;
  --stack-config) stack=$2 ;;
  --kubeconfig) kubeconfig=$2 ;;
  --release) [[ -f $2 ]] || die "no such release: $2" ;;
  *) die "unknown argument: $1" ;;
  esac
  shift 2
done
require_inputs
called check
for tool in kubectl helm clusterctl; do echo "PASS  tool $tool: $(command -v "$tool")"; done
kube version >/dev/null
echo 'WARN  egress: https://ghcr.io/v2/ not reachable within 10s'
has_fault site || exit 0
echo 'FAIL  release: it does not parse; run: nvkectl inspect nvkr-release'
die '1 finding(s) failed'
