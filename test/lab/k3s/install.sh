#!/bin/sh
# Stands in for k3s's install script: the same variables, the same files, and companions that destroy as much.
set -euf

say() { echo "[INFO]  $*"; }
die() {
  echo "[ERROR]  $*" >&2
  exit 1
}
put() { $sudo install -m "$1" /dev/stdin "$2"; }
fingerprint() { $sudo sha256sum "$bin/k3s" "$unit" "$unit.env" 2>&1 || true; }

fetch_binary() {
  case ${INSTALL_K3S_SKIP_DOWNLOAD:-} in true | binary)
    say 'Skipping k3s download and verify'
    [ -x "$bin/k3s" ] || die "Executable k3s binary not found at $bin/k3s"
    return
    ;;
  esac
  version=${INSTALL_K3S_VERSION:-}
  if [ -z "$version" ]; then
    channel=${INSTALL_K3S_CHANNEL_URL:-https://update.k3s.io/v1-release/channels}/${INSTALL_K3S_CHANNEL:-stable}
    version=$(curl -sSL -o /dev/null -w '%{url_effective}' "$channel" | sed 's|.*/||')
  fi
  say "Using $version as release"
  release=${GITHUB_URL:-https://github.com/k3s-io/k3s/releases}/download/$version
  expected=$(curl -fsL "$release/sha256sum-amd64.txt" | awk '$2 == "k3s" {print $1}')
  [ -n "$expected" ] || die 'Download failed'
  if [ -x "$bin/k3s" ] && [ "$(sha256sum <"$bin/k3s")" = "$expected  -" ]; then return; fi
  download=$(mktemp)
  trap 'rm -f "$download"' EXIT
  curl -fsL -o "$download" "$release/k3s" || die 'Download failed'
  [ "$(sha256sum <"$download")" = "$expected  -" ] || die "Download sha256 does not match $expected"
  put 755 "$bin/k3s" <"$download"
}

link_tools() {
  [ "${INSTALL_K3S_SYMLINK:-}" != skip ] || return 0
  for tool in kubectl crictl ctr; do
    if [ "${INSTALL_K3S_SYMLINK:-}" = force ] || { [ ! -e "$bin/$tool" ] && ! command -v $tool >/dev/null; }; then
      say "Creating $bin/$tool symlink to k3s"
      $sudo ln -sf k3s "$bin/$tool"
    fi
  done
}

# Neither companion reads config.yaml: only this variable tells them of another data directory.
preamble() {
  cat <<'SH'
#!/bin/sh
[ "$(id -u)" = 0 ] || exec sudo --preserve-env=K3S_DATA_DIR "$0" "$@"
export K3S_DATA_DIR="${K3S_DATA_DIR:-/var/lib/rancher/k3s}"
SH
}

killall_script() {
  preamble
  cat <<'SH'
for unit in /etc/systemd/system/k3s*.service; do
  [ -s "$unit" ] && systemctl stop "${unit##*/}"
done
for script in /etc/init.d/k3s*; do
  [ -x "$script" ] && "$script" stop
done

family() { for pid; do echo "$pid" && family $(ps -o pid= --ppid "$pid"); done; }
doomed=$(family $(ps -e -o pid= -o args= | awk -v shim="^$K3S_DATA_DIR/data/[^/]*/bin/containerd-shim" '$2 ~ shim {print $1}'))
[ -z "$doomed" ] || kill -9 $doomed 2>/dev/null

for prefix in /run/k3s /var/lib/kubelet/pods /var/lib/kubelet/plugins /run/netns/cni-; do
  awk -v prefix="$prefix" 'index($2, prefix) == 1 {print $2}' /proc/self/mounts | sort -r | while read -r point; do
    umount -f "$point" && rm -rf "$point"
  done
done

for namespace in $(ip netns list | awk '/^cni-/ {print $1}'); do ip netns delete "$namespace"; done
for device in $(ip -o link show master cni0 2>/dev/null | awk -F '[ @:]+' '{print $2}') \
  cni0 flannel.1 flannel-v6.1 kube-ipvs0 flannel-wg flannel-wg-v6; do
  ip link delete "$device" 2>/dev/null
done
command -v tailscale >/dev/null && tailscale set --advertise-routes=
rm -rf /var/lib/cni/
for tables in iptables ip6tables; do
  $tables-save | grep -v -e KUBE- -e CNI- | grep -iv flannel | $tables-restore
done
SH
}

uninstall_script() {
  preamble
  printf "name='%s' bin='%s' unit='%s'\n" "$name" "$bin" "$unit"
  cat <<'SH'
"$bin/k3s-killall.sh"
systemctl disable "$name"
systemctl reset-failed "$name"
systemctl daemon-reload
rm -f "$unit" "$unit.env"
trap 'rm -f "$bin/$name-uninstall.sh"' EXIT

for other in "${unit%/*}"/k3s*.service /etc/init.d/k3s*; do
  [ -e "$other" ] && echo 'Additional k3s services installed, skipping uninstall of k3s' && exit
done

for tool in kubectl crictl ctr; do
  [ -L "$bin/$tool" ] && rm -f "$bin/$tool"
done
rm -rf /etc/rancher/k3s /run/k3s /run/flannel
# Mount points in the data directory stay, emptied.
rm -rf "$K3S_DATA_DIR" 2>/dev/null
rm -rf /var/lib/kubelet
rm -f "$bin/k3s" "$bin/k3s-killall.sh"
if command -v yum >/dev/null; then
  yum remove -y k3s-selinux
  rm -f /etc/yum.repos.d/rancher-k3s-common*.repo
fi
SH
}

unit_file() {
  cat <<UNIT
[Unit]
Description=Lightweight Kubernetes
Wants=network-online.target
After=network-online.target

[Install]
WantedBy=multi-user.target

[Service]
Type=${INSTALL_K3S_TYPE:-notify}
EnvironmentFile=-/etc/default/%N
EnvironmentFile=-/etc/sysconfig/%N
EnvironmentFile=-$unit.env
KillMode=process
Delegate=yes
User=root
# The real unit has comments too, which a reader of it must pass over.
LimitNOFILE=1048576
LimitNPROC=infinity
LimitCORE=infinity
TasksMax=infinity
TimeoutStartSec=0
Restart=always
RestartSec=5s
ExecStartPre=-/sbin/modprobe br_netfilter
ExecStartPre=-/sbin/modprobe overlay
ExecStart=$bin/k3s \\
    $1 \\
UNIT
  shift
  for argument; do printf "\t'%s' \\\\\n" "$argument"; done
  echo
}

command -v systemctl >/dev/null || die 'Can not find systemd or openrc to use as a process supervisor for k3s'
# Quotes group the variable's words. Other punctuation is only text, as in --kubelet-arg=eviction-hard=memory.available<1Gi.
eval "set -- $(printf %s "${INSTALL_K3S_EXEC:-}" | sed 's|[^[:alnum:][:space:]"'\'']|\\&|g; s|\\\([-+,./:@^~]\)|\1|g') \"\$@\""
case ${K3S_URL:-https://} in https://*) ;; *) die "Only https:// URLs are supported for K3S_URL (have $K3S_URL)" ;; esac
case ${1:-} in '' | -*)
  if [ -z "${K3S_URL:-}" ]; then
    set -- server "$@"
  else
    [ -n "${K3S_TOKEN:-}${K3S_TOKEN_FILE:-}" ] ||
      die "Defaulted k3s exec command to 'agent' because K3S_URL is defined, but K3S_TOKEN or K3S_TOKEN_FILE is not defined."
    set -- agent "$@"
  fi
  ;;
esac

name=k3s-${INSTALL_K3S_NAME:-$1}
[ "$name" != k3s-server ] || name=k3s
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
bin=${INSTALL_K3S_BIN_DIR:-/usr/local/bin}
if [ -z "${INSTALL_K3S_BIN_DIR:-}" ] && ! $sudo test -w "$bin" && [ -d /opt/bin ]; then bin=/opt/bin; fi
unit=${INSTALL_K3S_SYSTEMD_DIR:-/etc/systemd/system}/$name.service
before=$(fingerprint)

fetch_binary
link_tools
killall_script | put 755 "$bin/k3s-killall.sh"
uninstall_script | put 755 "$bin/$name-uninstall.sh"
$sudo systemctl disable "$name" >/dev/null 2>&1 || true
$sudo rm -f "/etc/systemd/system/$name.service" "/etc/systemd/system/$name.service.env"
say "env: Creating environment file $unit.env"
sh -c 'export -p' | cut -d' ' -f2- | grep -E '^(K3S_|CONTAINERD_|(NO|HTTPS?)_PROXY|(no|https?)_proxy)' | put 600 "$unit.env"
say "systemd: Creating service file $unit"
unit_file "$@" | put 644 "$unit"

[ "${INSTALL_K3S_SKIP_ENABLE:-}" != true ] || exit 0
say "systemd: Enabling $name unit"
$sudo systemctl enable "$unit" >/dev/null
$sudo systemctl daemon-reload
[ "${INSTALL_K3S_SKIP_START:-}" != true ] || exit 0
if [ "$before" = "$(fingerprint)" ] && [ "${INSTALL_K3S_FORCE_RESTART:-}" != true ]; then
  say 'No change detected so skipping service start'
  exit 0
fi
for tables in iptables ip6tables; do
  command -v $tables-save >/dev/null || continue
  $sudo $tables-save | grep -v KUBE- | grep -iv flannel | $sudo $tables-restore
done
say "systemd: Starting $name"
$sudo systemctl restart "$name"
