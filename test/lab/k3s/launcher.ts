export const K3S_VERSIONS = ['v1.34.3+k3s1', 'v1.33.4+k3s1'];

/** What stands where the k3s binary would. */
export const launcher = (version) => `#!/bin/sh
case \${0##*/} in kubectl | ctr | crictl) set -- "\${0##*/}" "$@" ;; esac
case \${1:-} in
  -v | --version)
    echo 'k3s version ${version} (stand-in)'
    echo 'go version none' ;;
  kubectl)
    shift
    [ -n "\${KUBECONFIG:-}" ] || [ ! -e /etc/rancher/k3s/k3s.yaml ] || export KUBECONFIG=/etc/rancher/k3s/k3s.yaml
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
