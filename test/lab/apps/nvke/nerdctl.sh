#!/usr/bin/env bash
# Its images are unpacked archives in /srv/nvke/images. It builds nothing: a context's `image` directory is the result.
# shellcheck source=test/lab/apps/nvke/common.sh
. /srv/nvke/common.sh
cd_images() { cd /srv/nvke/images; }
directory() { echo "${1//[\/:]/_}"; }
called "nerdctl $1"

case "$1" in
tag)
  cd_images
  [[ -d $(directory "$2") ]] || die "no such image: $2"
  cp -aT "$(directory "$2")" "$(directory "$3")"
  ;;
build)
  [[ "$2 $3 $4 $6" == '--platform linux/amd64 -t -f' && -f $7 ]] || die "bad arguments: $*"
  cp -aT "$8/image" "/srv/nvke/images/$(directory "$5")"
  ;;
save)
  [[ "$2 $3 $4" == '--platform linux/amd64 -o' ]] || die "bad arguments: $*"
  cd_images
  entries=() directories=()
  for name in "${@:6}"; do
    in=$(directory "$name")
    directories+=("$in")
    entries+=("$(json "$in/manifest.json" \
      "JSON.stringify({ RepoTags: ['$name'], Config: '$in/' + it[0].Config, Layers: it[0].Layers.map((each) => '$in/' + each) })")")
  done
  (IFS=, && echo "[${entries[*]}]") >manifest.json
  tar -cf "$5" manifest.json "${directories[@]}"
  ;;
*) die "unknown command: $1" ;;
esac
