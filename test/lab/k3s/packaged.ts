// The components that k3s ships, by the names that the `disable` option accepts.
import { join } from 'node:path';
import { IMAGES } from './system-image.ts';

const RBAC = 'rbac.authorization.k8s.io';
const system = (name, more = {}) => ({ name, namespace: 'kube-system', ...more });

const grant = (name, subject, rules) => [
  { apiVersion: `${RBAC}/v1`, kind: 'ClusterRole', metadata: { name }, rules },
  {
    apiVersion: `${RBAC}/v1`,
    kind: 'ClusterRoleBinding',
    metadata: { name },
    roleRef: { apiGroup: RBAC, kind: 'ClusterRole', name },
    subjects: [subject],
  },
];

function coredns({ ClusterDNS, ClusterDomain }) {
  const labels = { 'k8s-app': 'kube-dns' };
  const Corefile = `.:53 {
    errors
    ready
    kubernetes ${ClusterDomain} in-addr.arpa ip6.arpa {
      pods insecure
      fallthrough in-addr.arpa ip6.arpa
    }
    reload
    import /etc/coredns/custom/*.override
    forward . /etc/resolv.conf
}
`;
  const container = {
    name: 'coredns',
    image: IMAGES.coredns,
    command: ['/coredns', '-conf', '/etc/coredns/Corefile'],
    volumeMounts: [
      { name: 'config-volume', mountPath: '/etc/coredns', readOnly: true },
      { name: 'custom-config-volume', mountPath: '/etc/coredns/custom', readOnly: true },
      { name: 'program', mountPath: '/coredns', readOnly: true },
    ],
    readinessProbe: { httpGet: { path: '/ready', port: 8181 }, periodSeconds: 2, timeoutSeconds: 5 },
  };
  const pod = {
    serviceAccountName: 'coredns',
    priorityClassName: 'system-cluster-critical',
    dnsPolicy: 'Default',
    terminationGracePeriodSeconds: 1,
    tolerations: ['CriticalAddonsOnly', 'node-role.kubernetes.io/control-plane'].map((key) => ({
      key,
      operator: 'Exists',
    })),
    containers: [container],
    volumes: [
      { name: 'config-volume', configMap: { name: 'coredns' } },
      { name: 'custom-config-volume', configMap: { name: 'coredns-custom', optional: true } },
      { name: 'program', hostPath: { path: '/opt/lab/bin/coredns', type: 'File' } },
    ],
  };
  const ports = [
    { name: 'dns', port: 53, protocol: 'UDP' },
    { name: 'dns-tcp', port: 53, protocol: 'TCP' },
  ];
  const clusterIPs = ClusterDNS.split(',');
  const ipFamilyPolicy = clusterIPs.length > 1 ? 'RequireDualStack' : 'SingleStack';
  const resources = ['endpoints', 'endpointslices', 'services', 'pods', 'namespaces'];
  return [
    { apiVersion: 'v1', kind: 'ServiceAccount', metadata: system('coredns') },
    ...grant('system:coredns', system('coredns', { kind: 'ServiceAccount' }), [
      { apiGroups: ['', 'discovery.k8s.io'], resources, verbs: ['list', 'watch'] },
    ]),
    { apiVersion: 'v1', kind: 'ConfigMap', metadata: system('coredns'), data: { Corefile } },
    {
      apiVersion: 'apps/v1',
      kind: 'Deployment',
      metadata: system('coredns', { labels }),
      spec: { selector: { matchLabels: labels }, template: { metadata: { labels }, spec: pod } },
    },
    {
      apiVersion: 'v1',
      kind: 'Service',
      metadata: system('kube-dns', { labels }),
      spec: { selector: labels, clusterIP: clusterIPs[0], clusterIPs, ipFamilyPolicy, ports },
    },
  ];
}

function localStorage({ flags, data }) {
  const paths = [flags['default-local-storage-path'] || join(data, 'storage')];
  const nodePathMap = [{ node: 'DEFAULT_PATH_FOR_NON_LISTED_NODES', paths }];
  return [
    {
      apiVersion: 'v1',
      kind: 'ConfigMap',
      metadata: system('local-path-config'),
      data: { 'config.json': JSON.stringify({ nodePathMap }, null, 2) },
    },
    {
      apiVersion: 'storage.k8s.io/v1',
      kind: 'StorageClass',
      metadata: {
        name: 'local-path',
        annotations: { defaultVolumeType: 'local', 'storageclass.kubernetes.io/is-default-class': 'true' },
      },
      provisioner: 'rancher.io/local-path',
      volumeBindingMode: 'WaitForFirstConsumer',
      reclaimPolicy: 'Delete',
    },
  ];
}

const traefik = () => [
  {
    apiVersion: 'networking.k8s.io/v1',
    kind: 'IngressClass',
    metadata: { name: 'traefik', annotations: { 'ingressclass.kubernetes.io/is-default-class': 'true' } },
    spec: { controller: 'traefik.io/ingress-controller' },
  },
];

const rolebindings = () =>
  grant('system:k3s-controller', { apiGroup: RBAC, kind: 'User', name: 'system:k3s-controller' }, [
    { apiGroups: [''], resources: ['nodes', 'persistentvolumes'], verbs: ['*'] },
    { apiGroups: [''], resources: ['pods'], verbs: ['get', 'list', 'watch'] },
    { apiGroups: [''], resources: ['configmaps'], resourceNames: ['local-path-config'], verbs: ['get'] },
    {
      apiGroups: ['', 'storage.k8s.io'],
      resources: ['persistentvolumeclaims', 'storageclasses'],
      verbs: ['get', 'list', 'watch'],
    },
  ]);

export const packagedManifests = (config, settings) => ({
  rolebindings: rolebindings(),
  'local-storage': localStorage(config),
  traefik: traefik(),
  coredns: coredns(settings),
});
