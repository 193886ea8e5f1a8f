export const K3S_VERSIONS = ['v1.34.3+k3s1', 'v1.33.4+k3s1'];

/** The script that is installed instead of the k3s binary. */
export const launcher = (version) => `#!/bin/sh
case \${0##*/} in kubectl | ctr | crictl) set -- "\${0##*/}" "$@" ;; esac
admin=/etc/rancher/k3s/k3s.yaml
say() { echo "$1[0000] $2" >&2; }

# Before it runs a tool, k3s looks for its data directory in its config files, and unpacks itself there.
unpack() {
  config=\${K3S_CONFIG_FILE:-/etc/rancher/k3s/config.yaml} data=
  for file in "$config" "$config".d/*.yaml "$config".d/*.yml; do
    [ -e "$file" ] || continue
    [ -r "$file" ] || { say WARN "open $file: permission denied" && data= && break; }
    data=$(sed -n 's/^data-dir: //p' "$file" | grep . || echo "$data")
  done
  data=\${K3S_DATA_DIR:-\${data:-$HOME/.rancher/k3s}}
  [ -e /var/lib/rancher/k3s/data/current ] || [ -e "$data/data/current" ] && return
  say INFO "Preparing data dir $data/data"
  mkdir -p "$data/data/current" || exit 1
}
case \${1:-} in kubectl | ctr | crictl) [ "$(id -u)" = 0 ] || unpack ;; esac

case \${1:-} in
  -v | --version)
    echo 'k3s version ${version} (stand-in)'
    echo 'go version none' ;;
  kubectl)
    shift
    case "\${KUBECONFIG:+ --kubeconfig} $*" in *' --kubeconfig'*) ;; *)
      [ ! -e $admin ] || export KUBECONFIG=$admin
      [ ! -e $admin ] || [ -r $admin ] ||
        say WARN "Unable to read $admin, please start server with --write-kubeconfig-mode or --write-kubeconfig-group to modify kube config permissions" ;;
    esac
    exec /opt/lab/kubernetes/${version.match(/[\d.]+/)[0]}/kubectl "$@" ;;
  ctr)
    shift
    export CONTAINERD_ADDRESS="\${CONTAINERD_ADDRESS:-/run/k3s/containerd/containerd.sock}"
    export CONTAINERD_NAMESPACE="\${CONTAINERD_NAMESPACE:-k8s.io}"
    exec /usr/bin/ctr "$@" ;;
  crictl)
    echo 'the stand-in for k3s has no crictl' >&2
    exit 1 ;;
  *) exec /usr/bin/node /opt/lab/standins/k3s.mjs '${version}' "$@" ;;
esac
`;
