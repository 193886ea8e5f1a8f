// A minikube node: the stand-in for k3s, with minikube's ranges, storage and directories.
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { basename, join } from 'node:path';
import {
  docker,
  dockerSucceeds,
  ensureImage,
  k3sFiles,
  labelFlags,
  nodeFlags,
  PREPARE_NODE,
  putFiles,
  repeat,
  startNode,
} from '../k3d/docker.ts';
import { containerOf, home, kubectl } from './profile.ts';

const IMAGE = 'gcr.io/k8s-minikube/kicbase:v0.0.50';
const ENTRYPOINT = '/bin/entrypoint';
const AGENT = '/var/lib/rancher/k3s/agent';
export const RANCHER_MARKER = '/var/lib/minikube/storage-provisioner-rancher';

// As in the real node, the bind mount hides whatever the user mounted at /tmp/hostpath-provisioner.
const BOOT = `${PREPARE_NODE}
mkdir -p /var/hostpath-provisioner /tmp/hostpath-provisioner /var/log /etc/containerd/certs.d ${AGENT}/etc/containerd
mount --bind /var/hostpath-provisioner /tmp/hostpath-provisioner
[ "$RUNTIME" != containerd ] || ln -sfn /etc/containerd/certs.d ${AGENT}/etc/containerd/certs.d
provision() {
  until [ -e "$1" ] && [ -e ${AGENT}/k3scontroller.kubeconfig ]; do sleep 1; done
  shift
  exec node /opt/lab/standins/provisioner.mjs --kubeconfig ${AGENT}/k3scontroller.kubeconfig --node "$(hostname)" "$@"
}
[ "$1" != server ] || provision / --minikube --path /tmp/hostpath-provisioner &
provision ${RANCHER_MARKER} --path /opt/local-path-provisioner &
trap 'kill $!; wait $!; exit' TERM
while :; do
  cat /etc/systemd/system/containerd.service.d/*.conf 2>/dev/null | sed -n 's/^Environment=//p' | xargs -rn1 >/run/variables
  (while read -r variable; do export "CONTAINERD_$variable"; done </run/variables; exec /bin/k3s "$@") &
  echo $! >/run/k3s.pid
  wait $!
done
`;

// A node has no systemd. This script restarts all of Kubernetes in it, with the variables of containerd's drop-ins.
const SYSTEMCTL = `#!/bin/sh -e
[ "$*" != daemon-reload ] || exit 0
[ "$*" = 'restart containerd' ] || { echo "the lab's stand-in does not imitate systemctl $*" >&2; exit 1; }
old=$(cat /run/k3s.pid)
kill "$old"
while kill -0 "$old" 2>/dev/null; do sleep 0.1; done
until curl -fs --noproxy '*' -o /dev/null 127.0.0.1:10248/healthz; do sleep 0.2; done
`;

const filesUnder = (directory) =>
  (existsSync(directory) ? readdirSync(directory, { recursive: true }) : []).filter((path) =>
    statSync(join(directory, path)).isFile(),
  );

function usersFiles() {
  const certificates = filesUnder(home('certs')).filter((path) => /\.(pem|crt)$/.test(path));
  return Object.fromEntries([
    ...filesUnder(home('files')).map((path) => [`/${path}`, readFileSync(home('files', path))]),
    ...certificates.map((path) => [`/etc/ssl/certs/${basename(path)}`, readFileSync(home('certs', path))]),
  ]);
}

/** Returns the first three bytes of the profile's network. */
export function ensureNetwork(name) {
  for (let third = 49; third < 250 && !dockerSucceeds(['network', 'inspect', name]); third += 9) {
    const labels = labelFlags({ 'created_by.minikube.sigs.k8s.io': true, 'name.minikube.sigs.k8s.io': name });
    dockerSucceeds(['network', 'create', `--subnet=192.168.${third}.0/24`, ...labels, name]);
  }
  return docker(['network', 'inspect', '-f', '{{(index .IPAM.Config 0).Subnet}}', name]).replace(/\.0\/24$/, '');
}

function k3sArguments(profile, node) {
  const { KubernetesConfig, APIServerPort, Nodes } = profile;
  if (!node.ControlPlane) return ['agent', `--server=https://${Nodes[0].IP}:${APIServerPort}`];
  const podRange = KubernetesConfig.ExtraOptions.find((option) => option.startsWith('kubeadm.pod-network-cidr='));
  return [
    ...['server', '--disable=traefik,local-storage', '--write-kubeconfig=/etc/kubernetes/admin.conf'],
    ...[`--https-listen-port=${APIServerPort}`, `--service-cidr=${KubernetesConfig.ServiceCIDR}`],
    ...[
      `--cluster-cidr=${podRange?.split('=')[1] ?? '10.244.0.0/16'}`,
      `--cluster-domain=${KubernetesConfig.DNSDomain}`,
    ],
    ...repeat('--tls-san', [...KubernetesConfig.APIServerNames, ...KubernetesConfig.APIServerIPs]),
  ];
}

/** Like minikube, it omits a proxy on loopback. */
const proxyVariables = () =>
  Object.entries(process.env)
    .filter(
      ([name, value]) => /^(https?|no)_proxy$/i.test(name) && !(/^http/i.test(name) && /localhost|127\.0/.test(value)),
    )
    .map(([name, value]) => `${name}=${value}`);

function createNode(profile, node) {
  const name = containerOf(profile, node);
  const labels = labelFlags({
    'created_by.minikube.sigs.k8s.io': true,
    'name.minikube.sigs.k8s.io': name,
    'mode.minikube.sigs.k8s.io': name,
    'role.minikube.sigs.k8s.io': '',
  });
  const env = [
    `RUNTIME=${profile.KubernetesConfig.ContainerRuntime}`,
    `K3S_TOKEN=${profile.UUID}`,
    'KUBECONFIG=/etc/kubernetes/admin.conf',
  ];
  const ports = [`${profile.ListenAddress || '127.0.0.1'}::${profile.APIServerPort}`, ...profile.ExposedPorts];
  ensureImage(IMAGE, ENTRYPOINT, {
    [ENTRYPOINT]: BOOT,
    '/bin/aux/systemctl': SYSTEMCTL,
    '/bin/aux/sudo': '#!/bin/sh\nexec "$@"\n',
  });
  docker(['volume', 'create', ...labels, name]);
  docker([
    ...['create', ...nodeFlags(name), '--tmpfs=/tmp:exec', '--network', profile.Name, '--ip', node.IP, ...labels],
    ...repeat('--volume', [`${name}:/var`, profile.MountString].filter(Boolean)),
    ...[...repeat('--env', [...env, ...proxyVariables()]), ...repeat('--publish', ports)],
    ...(profile.Memory ? [`--memory=${profile.Memory}m`] : []),
    ...[`--add-host=host.minikube.internal:${node.IP.replace(/\d+$/, '1')}`, IMAGE, ...k3sArguments(profile, node)],
  ]);
}

export async function bootNode(profile, node, state, timeoutMs) {
  const name = containerOf(profile, node);
  if (state === 'Nonexistent') createNode(profile, node);
  putFiles(name, usersFiles());
  if (state === 'Running') return;
  putFiles(name, k3sFiles(profile.KubernetesConfig.KubernetesVersion), 0o755);
  if (profile.Addons['storage-provisioner-rancher']) putFiles(name, { [RANCHER_MARKER]: '' });
  await startNode(name, timeoutMs);
  kubectl(profile, ['wait', '--for=create', `node/${name}`, '--timeout=120s']);
  const labels = { name: profile.Name, primary: node.ControlPlane, version: 'v1.38.1' };
  const pairs = Object.entries(labels).map(([key, value]) => `minikube.k8s.io/${key}=${value}`);
  kubectl(profile, ['label', '--overwrite', `node/${name}`, ...pairs]);
}

export function applyStorageClasses(profile) {
  const rancher = Boolean(profile.Addons['storage-provisioner-rancher']);
  const storageClass = (name, provisioner, volumeBindingMode, isDefault) => ({
    apiVersion: 'storage.k8s.io/v1',
    kind: 'StorageClass',
    metadata: { name, annotations: { 'storageclass.kubernetes.io/is-default-class': `${isDefault}` } },
    provisioner,
    volumeBindingMode,
  });
  const items = [
    profile.Addons['default-storageclass'] &&
      storageClass('standard', 'k8s.io/minikube-hostpath', 'Immediate', !rancher),
    rancher && storageClass('local-path', 'rancher.io/local-path', 'WaitForFirstConsumer', true),
  ].filter(Boolean);
  if (items.length) kubectl(profile, ['apply', '-f-'], JSON.stringify({ apiVersion: 'v1', kind: 'List', items }));
}
