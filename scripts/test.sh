#!/bin/sh
# Installs what it needs, then runs lint, types, the build, and the tests. See docs/testing.md.
set -eu
cd "$(dirname "$0")/.."

full='' vm=''
for option; do
  case $option in
    --full) full=1 && export SLIPWAY_TEST_FULL=1 ;;
    --vm) vm=1 ;;
    *) echo 'usage: scripts/test.sh [--full] [--vm]' >&2 && exit 64 ;;
  esac
done

sh test/lab/install-tools.sh ${vm:+--vm}
PATH=$PWD/node_modules/.bin:$PATH
scratch=$(mktemp -d)
trap 'bun test/lab/cli.ts clean >/dev/null 2>&1 || true; rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

passed=0 failed=0 skipped=0
note() { echo "$1" >>"$scratch/notes"; }
fail() { failed=$((failed + 1)) && note "Failed: $1"; }

# CI must never pass by skipping.
cannot_run() {
  if [ "${CI:-}" = true ]; then fail "$1"; else note "Skipped: $1"; fi
}

check() {
  printf '\n== %s\n' "$1"
  name=$1
  shift
  "$@" || fail "$name"
}

lint_shell() {
  find . -name node_modules -prune -o -name .git -prune -o -name dist -prune -o -name fixtures -prune -o -type f \
    -exec awk 'FNR == 1 && (FILENAME ~ /\.sh$/ || /^#!.*[\/ ](ba)?sh( |$)/) { print FILENAME } { nextfile }' {} + |
    tr '\n' '\0' | xargs -0 shellcheck
}

# run_tests PROJECT COMMAND...: adds a vitest project's results to the totals.
run_tests() {
  project=$1 report=$scratch/$1.json
  shift
  printf '\n== %s tests\n' "$project"
  status=0
  "$@" run --project "$project" --reporter=default --reporter=json --outputFile.json="$report" || status=$?
  node -p 'const r = require(process.argv[1]);
    [r.numPassedTests, r.numFailedTests, r.numPendingTests + r.numTodoTests].join(" ")' "$report" \
    >"$scratch/counts" 2>/dev/null || echo 0 0 0 >"$scratch/counts"
  read -r good bad left <"$scratch/counts"
  passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + left))
  # A file that does not load, or a hook that throws, fails no single test.
  if [ "$status" != 0 ] && [ "$bad" = 0 ]; then fail "the $project tests, outside any one test"; fi
}

check Biome biome check --error-on-warnings .
if command -v shellcheck >/dev/null; then check shellcheck lint_shell; else cannot_run 'shellcheck, which is not installed'; fi
check types tsc --noEmit
check 'unused code' knip
check 'code that only tests use' knip --production
check build sh scripts/build
if [ -z "$vm" ] || [ -n "$full" ]; then
  run_tests unit bun --bun vitest
  reason=$(bun test/lab/cli.ts check 2>&1) || cannot_run "the e2e tests that need the lab: $reason"
  run_tests e2e vitest
fi
if [ -n "$vm" ]; then run_tests vm vitest; fi

echo
[ ! -e "$scratch/notes" ] || cat "$scratch/notes"
echo "$passed passed, $failed failed, $skipped skipped"
[ "$failed" = 0 ]
