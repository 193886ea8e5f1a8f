#!/usr/bin/env bash
# Like the real one, it overwrites the database's Secret, and applies only the values files of this run.
# shellcheck source=test/lab/apps/nvke/common.sh
. /srv/nvke/common.sh
[[ "$1 $2 $3" == 'install --deploy-path deploy/nico' ]] || die "bad arguments: $*"
shift 3
timeout=15m values_for=() release='' dry_run=''
while (($#)); do
  case $1 in
  --sitespec) sitespec=$2 ;;
  --stack-config) stack=$2 ;;
  --kubeconfig) kubeconfig=$2 ;;
  --release) release=$2 ;;
  --timeout) timeout=$2 ;;
  --values-for) values_for+=("$2") ;;
  --dry-run) dry_run=1 && shift && continue ;;
  --) shift && break ;;
  *) die "unknown argument: $1" ;;
  esac
  shift 2
done
require_inputs
if [[ $dry_run ]]; then
  called 'deploy --dry-run'
  sed -n "s|.*name: \(.*\), type: helm.*|helm upgrade --install \1 $*|p" <deploy/nico/nvke-deploy.yaml
  exit
fi
called deploy
kube -n cert-manager get deployment cert-manager-webhook >/dev/null || die 'Cluster API must come first'
if [[ -n $release && $(json "$release" it.platform) != linux/amd64 ]]; then
  echo 'controller: the release has no cwe artifact for linux/amd64' >&2
  die 'the render failed'
fi

secret() {
  namespace "$1"
  printf %s "$4" | kube -n "$1" create secret generic "$2" --from-file="$3=/dev/stdin" --dry-run=client -o yaml | put
}
secret capnico-system nico-credentials token "$NVKECTL_NICO_TOKEN"
for each in postgres temporal; do secret "$each" nvke-database postgres-password "$NVKECTL_DATABASE_PASSWORD"; done

while read -r item; do
  read -r name in < <(sed -n 's/^release: { name: \(.*\), namespace: \(.*\) }/\1 \2/p' "deploy/nico/$item/release.yaml")
  files=(--values "${release:-$stack}" --values "$stack")
  for entry in "${values_for[@]}"; do [[ $entry != "$item="* ]] || files+=(--values "${entry#*=}"); done
  helm upgrade --install "$name" "deploy/nico/$item/chart" --kubeconfig "$kubeconfig" --namespace "$in" \
    --create-namespace --wait --timeout "$timeout" "${files[@]}" "$@" </dev/null
done < <(sed -n 's/.*name: \(.*\), type: helm.*/\1/p' deploy/nico/nvke-deploy.yaml)
