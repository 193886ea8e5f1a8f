#!/bin/sh
# Demonstrates Slipway on disposable hosts. It requires root on Linux, but no account. See docs/testing.md.
set -eu
cd "$(dirname "$0")/.."

case "$*" in
  '' | --shell) ;;
  *) echo 'usage: scripts/demo.sh [--shell]' >&2 && exit 64 ;;
esac

sh test/lab/install-tools.sh
PATH=$PWD/node_modules/.bin:$PATH
reason=$(bun test/lab/cli.ts check 2>&1) || { echo "The demo cannot run here: $reason." >&2 && exit 1; }
sh scripts/build
exec bun test/lab/demo.ts "$@"
