#!/usr/bin/env bash
# programs.sh OUT BASE PROGRAM...: copies programs, given by their paths on this machine, with their libraries.
set -euo pipefail
out=$1 base=$2
libraries=usr/lib/x86_64-linux-gnu

for program in "${@:3}"; do
  if [ "$program" = "$base/usr/bin/busybox" ]; then
    install -D "$program" "$out/bin/busybox"
    for applet in $("$program" --list | grep -vx busybox); do ln -s busybox "$out/bin/$applet"; done
    continue
  fi
  install -D -t "$out/usr/bin" "$program"
  # conda-forge's Go programs need the loader, though ldd calls them static.
  install -D -t "$out/lib64" "$base/$libraries/ld-linux-x86-64.so.2"
  install -D -t "$out/$libraries" "$base/$libraries"/lib{c.so.6,dl.so.2,pthread.so.0,resolv.so.2}
  [[ $program == "$base"/* ]] || continue
  for library in $(chroot "$base" ldd "${program#"$base"}" 2>/dev/null | awk '$2 == "=>" {print $3}'); do
    install -D -t "$out/$libraries" "$base$library"
  done
  if [ "$program" = "$base/usr/bin/node" ]; then
    # Debian keeps some of node's built-in modules as files.
    (cd "$base" && cp -a --parents usr/share/nodejs "$out")
  fi
done
