#!/bin/sh
# Installs Slipway on this machine and runs it with the given arguments.
#
#   curl -fsSL ADDRESS/install.sh | bash -s -- [COMMAND] [FLAGS]    fetches the released binary
#   ./install.sh [COMMAND] [FLAGS]                                  in a checkout, builds it
#
# The braces make the shell read the whole script before it runs anything, so a truncated download does nothing.
{
  # scripts/release fills these in.
  stamped_url=''
  stamped_checksums=''
  stamped_form=''

  say() { printf '%s\n' "$@" >&2; }
  has() { command -v "$1" >/dev/null 2>&1; }

  # fail WHAT FIX
  fail() {
    say "Error: $1" "$2"
    exit 1
  }

  # Removes the spaces, line ending and quotes that are often pasted together with a value.
  unwrap() { printf '%s\n' "$1" | sed "s/^[[:space:]\"']*//; s/[[:space:]\"']*\$//"; }

  sha256_of() {
    if has sha256sum; then sha256sum; elif has shasum; then shasum -a 256; else openssl dgst -sha256 -r; fi <"$1" |
      cut -c1-64
  }

  checksum_for() {
    printf '%s\n' "$checksums" | tr -d '\r' | awk -v name="$1" '$2 == name || $2 == "*" name { print tolower($1); exit }'
  }

  refuse_cpu() {
    fail "This CPU does not support $1, which Slipway needs." \
      "In a virtual machine, choose the CPU type 'host' or x86-64-v2 (not kvm64 or qemu64), then power it off and on."
  }

  refuse_32_bit() {
    fail "Slipway has no 32-bit build, and this system is 32-bit ($machine)." \
      "Install a 64-bit system, such as Raspberry Pi OS (64-bit) on a Pi 3 or later."
  }

  choose_platform() {
    machine=$(uname -m)
    case $machine in
      x86_64 | amd64) cpu=x64 ;;
      aarch64 | arm64) cpu=arm64 ;;
      arm* | i?86) refuse_32_bit ;;
      *) fail "Slipway has no build for $machine." "Run it on an x64 or arm64 machine." ;;
    esac
    case $(uname -s) in
      Linux)
        # A 64-bit kernel can run a 32-bit system, which is common on a Raspberry Pi.
        [ "$(getconf LONG_BIT 2>/dev/null)" != 32 ] || refuse_32_bit
        if [ $cpu = x64 ] && grep -qs '^flags' /proc/cpuinfo && ! grep -qw sse4_2 /proc/cpuinfo; then
          refuse_cpu SSE4.2
        fi
        platform=linux-$cpu
        if ldd --version 2>&1 | grep -q musl; then platform=$platform-musl; fi
        ;;
      Darwin)
        # Under Rosetta, uname names the emulated CPU.
        [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" != 1 ] || cpu=arm64
        platform=darwin-$cpu
        ;;
      *) fail "Slipway has no build for $(uname -s)." "Run it on Linux or macOS. On Windows, use WSL 2." ;;
    esac
  }

  choose_directory() {
    chosen_directory=$(unwrap "${SLIPWAY_BIN_DIR:-}")
    if [ -n "$chosen_directory" ]; then
      directory=$chosen_directory
    elif [ -w /usr/local/bin ]; then
      directory=/usr/local/bin
    else
      directory=${HOME:-/nonexistent}/.local/bin
    fi
    program=$directory/slipway
  }

  # The directory is next to the binary, so that the last step is a rename and a noexec /tmp does not matter.
  make_work_directory() {
    [ -z "$work" ] || return 0
    for left in "$directory"/.slipway-new.*; do
      kill -0 "${left##*.}" 2>/dev/null || rm -rf "$left" 2>/dev/null || true
    done
    work=$directory/.slipway-new.$$
    trap 'rm -rf "$work"' EXIT
    trap 'exit 130' INT TERM HUP
    { mkdir -p "$directory" && rm -rf "$work" && mkdir -m 700 "$work"; } ||
      fail "Cannot write to $directory." "Set SLIPWAY_BIN_DIR to a directory that you can write to."
  }

  find_ca_file() {
    ca_file=${SLIPWAY_CA_FILE:-}
    previous=''
    for argument; do
      case $argument in --ca-file=*) ca_file=${argument#*=} ;; esac
      [ "$previous" != --ca-file ] || ca_file=$argument
      previous=$argument
    done
    ca_file=$(unwrap "$ca_file")
  }

  # curl and wget use a CA file instead of the system's root CAs, so both are combined into one file.
  bundle_roots() {
    grep -qs 'BEGIN CERTIFICATE' "$ca_file" ||
      fail "The CA file $ca_file cannot be read, or is not a PEM certificate." "Correct it and run the same command."
    for roots in "$ca_file" "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" /etc/pki/tls/certs/ca-bundle.crt \
      /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem; do
      if [ -r "$roots" ]; then cat "$roots" && echo; fi
    done >"$work/roots.pem"
  }

  # get NAME runs in a subshell, so that Slipway does not inherit the variables that it exports.
  get() (
    export http_proxy="${http_proxy:-${HTTP_PROXY:-}}" https_proxy="${https_proxy:-${HTTPS_PROXY:-}}"
    export no_proxy="${no_proxy:-${NO_PROXY:-}}"
    [ -z "$ca_file" ] || export SSL_CERT_FILE="$work/roots.pem"
    if has curl; then
      meter=--silent
      case $1 in *z) [ ! -t 2 ] || meter=--progress-bar ;; esac
      curl --fail --location --show-error $meter --retry 3 --connect-timeout 15 --speed-limit 1 --speed-time 30 \
        --proto-redir "=https,${url%%:*}" ${ca_file:+--cacert "$work/roots.pem"} --output "$work/$1" "$url/$1"
    elif wget --version >/dev/null 2>&1; then
      wget --no-verbose --tries 4 --timeout 30 ${ca_file:+--ca-certificate "$work/roots.pem"} -O "$work/$1" "$url/$1"
    else
      # BusyBox's wget supports few options.
      wget -q -T 30 -O "$work/$1" "$url/$1"
    fi
  )

  fetch() {
    has curl || has wget || fail "Neither curl nor wget is installed." "Install one, then run the same command."
    make_work_directory
    [ -z "$ca_file" ] || bundle_roots
    status=0
    get "$1" || status=$?
    case $status in
      0) ;;
      5 | 60) fail "The certificate of $url is not trusted." "Set SLIPWAY_CA_FILE to your company's CA certificate." ;;
      3 | 23) fail "Cannot save $1 in $directory." "Free some space there, or set SLIPWAY_BIN_DIR to another directory." ;;
      *) fail "Cannot download $url/$1." "Check the address and the network. Behind a proxy, set HTTPS_PROXY." ;;
    esac
    case $(head -c 256 "$work/$1" | LC_ALL=C tr -cd '!-~') in
      '<'*)
        fail "A web page was returned instead of $url/$1, probably by a login page or proxy." \
          "Sign in to the network, or set HTTPS_PROXY, then run the same command."
        ;;
    esac
  }

  try_new_binary() {
    chmod 755 "$work/slipway"
    status=0
    said=$({ "$work/slipway" --version </dev/null; } 2>&1) || status=$?
    [ $status != 0 ] || return 0
    [ -z "$said" ] || say "$(printf '%s\n' "$said" | head -n 3)"
    case $status:$said in
      132:*) refuse_cpu "an instruction" ;;
      *libstdc++* | *libgcc*)
        fail "Slipway needs the C++ library, which is missing here." \
          "Install it (on Alpine: apk add libstdc++ libgcc), then run the same command."
        ;;
      *GLIBC_*) fail "This system's C library is too old for Slipway." "Use a system with glibc 2.17 or later." ;;
      127:*)
        fail "A library or loader that Slipway needs is missing here." \
          "Install the package that has it (on NixOS, enable nix-ld), then run the same command."
        ;;
      126:*)
        fail "Binaries cannot be run from $directory, which may be mounted noexec." \
          "Set SLIPWAY_BIN_DIR to a directory that allows execution, then run the same command."
        ;;
      *) fail "The new Slipway does not start here (exit code $status)." "Nothing was replaced. Please report this." ;;
    esac
  }

  put_in_place() {
    try_new_binary
    # Every Slipway binary contains this name. Searching the file is safer than running an unknown binary.
    if [ -e "$program" ] && ! grep -qs SLIPWAY_RELEASE_URL "$program"; then
      fail "$program is not Slipway, so it was not replaced." "Move it, or set SLIPWAY_BIN_DIR to another directory."
    fi
    mv -f "$work/slipway" "$program"
    say "Installed $program"
    found=$(command -v slipway) || true
    if [ -z "$found" ] || ! cmp -s "$found" "$program"; then
      # An install of k3s also copies Slipway to /usr/local/bin, so Slipway gives the advice when it ends.
      export SLIPWAY_NOT_ON_PATH=1
    fi
  }

  install_release() {
    case $url in
      https://* | http://* | file://*) ;;
      '') fail "This install.sh has no release address." "Set SLIPWAY_RELEASE_URL, or run ./install.sh in a checkout." ;;
      *) fail "SLIPWAY_RELEASE_URL is not an http or https address." "Correct it and run the same command." ;;
    esac
    has sha256sum || has shasum || has openssl ||
      fail "No tool to verify the download's checksum is installed." "Install sha256sum, shasum or openssl, then run the same command."
    checksums=$stamped_checksums
    if [ -z "$checksums" ]; then
      fetch checksums.txt
      checksums=$(cat "$work/checksums.txt")
    fi

    build=slipway-$platform
    unpacked=$(checksum_for "$build")
    for installed in "$program" "${chosen_directory:-/usr/local/bin}/slipway"; do
      if [ -n "$unpacked" ] && [ -x "$installed" ] && [ "$(sha256_of "$installed")" = "$unpacked" ]; then
        program=$installed
        return 0
      fi
    done

    archive=$build.gz unpack=gzip
    if has xz && [ -n "$(checksum_for "$build.xz")" ]; then archive=$build.xz unpack=xz; fi
    expected=$(checksum_for "$archive")
    [ -n "$expected" ] || fail "The release at $url has no build for $platform." "Build Slipway from a checkout."
    say "Downloading Slipway for $platform"
    fetch "$archive"
    [ "$(sha256_of "$work/$archive")" = "$expected" ] ||
      fail "$url/$archive does not match its checksum, and was not used." \
        "Run the same command. If it happens again, the server or a proxy has a corrupt or altered copy."
    $unpack -dc <"$work/$archive" >"$work/slipway" ||
      fail "Cannot unpack Slipway in $directory." "Free some space there, or set SLIPWAY_BIN_DIR to another directory."
    put_in_place
  }

  install_checkout() {
    has npm || fail "Building Slipway needs Node.js 20 or later, with npm." "Install it. If you used sudo, run without sudo."
    say "Building Slipway from $1"
    (
      cd "$1" || exit
      { npm ls --include=dev && node_modules/.bin/bun --version; } >/dev/null 2>&1 || npm ci --include=dev || exit
      sh scripts/build
    ) </dev/null >&2 || fail "The build failed." "Fix the error above, then run the same command."
    if cmp -s "$1/dist/slipway" "$program"; then return 0; fi
    make_work_directory
    cp "$1/dist/slipway" "$work/slipway"
    put_in_place
  }

  main() {
    set -eu
    # With these variables set, Bun would run other code instead of Slipway, possibly as root.
    unset BUN_OPTIONS BUN_BE_BUN
    work=''
    url=$(unwrap "${SLIPWAY_RELEASE_URL:-$stamped_url}" | sed 's|/*$||')
    # Slipway puts this URL in the join command for other machines, which cannot use a local directory.
    case $url in http*) export SLIPWAY_RELEASE_URL="$url" ;; *) unset SLIPWAY_RELEASE_URL ;; esac

    # These match the PipeOps scripts: two run a fixed command, and the installer's `uninstall` also removes the
    # cluster.
    case $stamped_form:${1:-} in
      k8-install:uninstall) set -- "$@" --uninstall-k3s ;;
      k8-join-worker:*) set -- join-worker "$@" ;;
      k8-uninstall:*) set -- uninstall "$@" ;;
    esac

    choose_platform
    choose_directory
    find_ca_file "$@"
    # When the script is piped, $0 is the shell, and the working directory must not be trusted.
    here=$(dirname -- "$0")
    if [ -z "$stamped_url" ] && [ "${0##*/}" = install.sh ] && grep -qs '"name": "slipway"' "$here/package.json"; then
      install_checkout "$(CDPATH='' cd -- "$here" && pwd)"
    else
      install_release
    fi
    [ -z "$work" ] || rm -rf "$work"
    trap - EXIT INT TERM HUP

    # Standard input is the pipe that delivered this script, so prompts must read from the terminal.
    if (: </dev/tty) 2>/dev/null; then exec "$program" "$@" </dev/tty; fi
    exec "$program" "$@" </dev/null
  }

  main "$@"
}
