# shellcheck shell=bash
# Shared by the stand-ins for NVKE's tools. Each notes its call in /srv/nvke/calls, and fails as /srv/nvke/fault says.
set -euo pipefail

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}
called() { echo "$*" >>/srv/nvke/calls; }
has_fault() { grep -qsx "$1" /srv/nvke/fault; }
kube() { kubectl --kubeconfig "${kubeconfig:?needs --kubeconfig}" "$@"; }
put() { kube apply --server-side --force-conflicts -f - >/dev/null; }
namespace() { kube create namespace "$1" --dry-run=client -o yaml | put; }

# json FILE EXPRESSION, in which the file is `it`
json() { node -p "const it = JSON.parse(fs.readFileSync(process.argv[1])); $2" "$1"; }

require_inputs() {
  [[ -f ${sitespec:-} && -f ${stack:-} && -f ${kubeconfig:-} ]] || die 'needs --sitespec, --stack-config and --kubeconfig'
  [[ -f deploy/nico/nvke-deploy.yaml ]] || die "must run from the checkout's root"
  nvkectl inspect stack-config "$stack" >/dev/null
}
