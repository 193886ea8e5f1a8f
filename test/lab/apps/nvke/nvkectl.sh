#!/usr/bin/env bash
# shellcheck source=test/lab/apps/nvke/common.sh
. /srv/nvke/common.sh
site=$HOME/.nvkectl-site

ask_api() { curl -fsS --max-time 10 -o /dev/null "$(cut -d' ' -f2 "$site")/healthz" || die 'cannot reach the site'; }

case "$1 $2" in
'inspect sitespec')
  grep -qs '^clusterName: ' "$3" || die "$3 is not a site spec"
  sed -n "s/^clusterName: \(.*\)/SITE_NAME='\1'/p; s/^vip: \(.*\)/SITE_VIP='\1'/p" "$3"
  ;;
'inspect stack-config')
  for name in NVKECTL_{NICO_TOKEN,NODE_USER,NODE_PASSWORD,DATABASE_PASSWORD}; do
    [[ -n ${!name:-} ]] || die "environment: $name is not set"
  done
  [[ $(json "$3" '!!it.nico.orgID && Object.keys(it).every((key) => /^(nico|images|mirror)$/.test(key))') == true ]] ||
    die "$3 is not a stack config"
  ;;
'config set-site')
  [[ $# == 8 && "$3 $5 $7" == '--name --url --kubeconfig' && $8 == /* && -f $8 ]] || die "bad arguments: $*"
  called "set-site $4 $6 $8"
  echo "$4 $6 $8" >"$site"
  ;;
'get providers')
  ask_api
  state=NOT_CONFIGURED
  /opt/lab/bin/kubectl --kubeconfig "$(cut -d' ' -f3 "$site")" -n capnico-system get secret nico-credentials >/dev/null &&
    state=CONFIGURED
  printf 'NAME  STATUS\nnico  %s\n' "$state"
  ;;
'get clusters') ask_api ;;
*) die "unknown command: $*" ;;
esac
