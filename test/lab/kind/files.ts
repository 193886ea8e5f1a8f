import { source } from '../build/cache.ts';
import { bundle } from '../build/standins.ts';
import { versions } from '../build/tools.ts';

const unit = (command: string, more = '') =>
  `[Unit]\nStartLimitIntervalSec=0\n[Service]\n${more}ExecStart=${command}\nRestart=always\nRestartSec=1\n`;
const afterJoining =
  "ExecStartPre=sh -c 'until [ -s /etc/kubernetes/kubelet.conf ]; do sleep 0.2; done'\nTimeoutStartSec=infinity\n";

// The flags override kind's choice of the systemd driver, which requires cgroups that a nested node does not have.
const kubelet = `[Unit]
After=containerd.service
ConditionPathExists=/var/lib/kubelet/config.yaml
${unit(
  `/usr/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS \\
  --cgroup-driver=cgroupfs --cgroup-root=/`,
  'EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\n',
)}`;

/** The network and the provisioner run as units with the kubelet's credentials, so nodes get these RBAC permissions. */
function nodeRights(name: string, rules: object[]) {
  const rbac = 'rbac.authorization.k8s.io';
  const common = { apiVersion: `${rbac}/v1`, metadata: { name } };
  const roleRef = { apiGroup: rbac, kind: 'ClusterRole', name };
  return [
    { ...common, kind: 'ClusterRole', rules },
    { ...common, kind: 'ClusterRoleBinding', roleRef, subjects: [{ kind: 'Group', name: 'system:nodes' }] },
  ];
}

const list = (items: object[]) => JSON.stringify({ apiVersion: 'v1', kind: 'List', items });
const read = ['get', 'list', 'watch'];

const storage = [
  {
    apiVersion: 'storage.k8s.io/v1',
    kind: 'StorageClass',
    metadata: { name: 'standard', annotations: { 'storageclass.kubernetes.io/is-default-class': 'true' } },
    provisioner: 'rancher.io/local-path',
    volumeBindingMode: 'WaitForFirstConsumer',
    reclaimPolicy: 'Delete',
  },
  ...nodeRights('local-path-provisioner-role', [
    { apiGroups: [''], resources: ['persistentvolumes', 'events'], verbs: ['*'] },
    { apiGroups: [''], resources: ['persistentvolumeclaims', 'nodes', 'configmaps'], verbs: read },
    { apiGroups: ['storage.k8s.io'], resources: ['storageclasses'], verbs: read },
  ]),
];

/** The small files of the node image. */
export async function nodeFiles() {
  return {
    '/usr/local/bin/entrypoint': await source('kind/entrypoint.sh'),
    '/kind/version': `v${versions.kubernetes}\n`,
    '/kind/network.sh': await source('kind/network.sh'),
    '/kind/provisioner.mjs': await bundle('provisioner/main.ts'),
    '/kind/manifests/default-cni.yaml': list(
      nodeRights('kindnet', [{ apiGroups: [''], resources: ['nodes'], verbs: read }]),
    ),
    '/kind/manifests/default-storage.yaml': list(storage),
    '/etc/systemd/system/multi-user.target.d/kind.conf':
      '[Unit]\nWants=containerd.service kubelet.service kindnet.service provisioner.service\n',
    '/etc/systemd/system/kubelet.service': kubelet,
    '/etc/systemd/system/kindnet.service': unit('/kind/network.sh', afterJoining),
    '/etc/systemd/system/provisioner.service': unit(
      '/usr/bin/node /kind/provisioner.mjs --kubeconfig /etc/kubernetes/kubelet.conf --node %H --path /var/local-path-provisioner',
      afterJoining,
    ),
  };
}
