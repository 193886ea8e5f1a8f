// Small manifests that use the same object names as the vendors' manifests.
import { stringify } from 'yaml';

export const toYaml = (objects: object[]) =>
  objects.map((each) => stringify(each, { aliasDuplicateObjects: false })).join('---\n');

export function crd(name: string, kind: string, version: string, { scope = 'Namespaced', status = false } = {}) {
  const [plural, ...group] = name.split('.');
  const schema = { openAPIV3Schema: { type: 'object', 'x-kubernetes-preserve-unknown-fields': true } };
  const versions = [
    { name: version, served: true, storage: true, schema, subresources: status ? { status: {} } : undefined },
  ];
  return {
    apiVersion: 'apiextensions.k8s.io/v1',
    kind: 'CustomResourceDefinition',
    metadata: {
      name,
      annotations: name.endsWith('.k8s.io') ? { 'api-approved.kubernetes.io': 'unapproved, a stand-in' } : {},
    },
    spec: { group: group.join('.'), scope, names: { kind, plural }, versions },
  };
}

export function deployment(name: string, labels: object, container: object, { namespace, ...pod } = {}) {
  return {
    apiVersion: 'apps/v1',
    kind: 'Deployment',
    metadata: { name, namespace, labels },
    spec: {
      selector: { matchLabels: labels },
      template: { metadata: { labels }, spec: { terminationGracePeriodSeconds: 1, containers: [container], ...pod } },
    },
  };
}

export const idle = { name: 'main', image: 'docker.io/library/busybox:1.37' };

function operator(name: string, namespace: string, labels: object, container: object) {
  const readinessProbe = { httpGet: { path: '/readyz', port: 8081 }, periodSeconds: 1 };
  return [
    { apiVersion: 'v1', kind: 'Namespace', metadata: { name: namespace } },
    { apiVersion: 'v1', kind: 'ServiceAccount', metadata: { name, namespace } },
    {
      apiVersion: 'rbac.authorization.k8s.io/v1',
      kind: 'ClusterRoleBinding',
      metadata: { name },
      roleRef: { apiGroup: 'rbac.authorization.k8s.io', kind: 'ClusterRole', name: 'cluster-admin' },
      subjects: [{ kind: 'ServiceAccount', name, namespace }],
    },
    deployment(name, labels, { ...container, readinessProbe }, { namespace, serviceAccountName: name }),
  ];
}

export const jumpstarterInstaller = toYaml([
  crd('jumpstarters.operator.jumpstarter.dev', 'Jumpstarter', 'v1alpha1', { status: true }),
  ...operator(
    'jumpstarter-operator-controller-manager',
    'jumpstarter-operator-system',
    { 'app.kubernetes.io/name': 'jumpstarter-operator' },
    {
      name: 'manager',
      image: 'quay.io/jumpstarter-dev/jumpstarter-operator:latest',
      command: ['/manager'],
    },
  ),
]);

export const kleymDeployment = toYaml([
  crd('inferenceidentitybindings.kleym.sonda.red', 'InferenceIdentityBinding', 'v1alpha1'),
  ...operator(
    'kleym-operator',
    'kleym-system',
    { 'app.kubernetes.io/name': 'kleym', 'app.kubernetes.io/component': 'operator' },
    {
      name: 'operator',
      image: 'ghcr.io/sonda-red/kleym-operator:latest',
      command: ['/kleym-operator'],
      args: [
        '--metrics-bind-address=:8443',
        '--leader-elect',
        '--health-probe-bind-address=:8081',
        '--trust-domain=kleym.sonda.red',
      ],
    },
  ),
]);

export const kleymMonitor = toYaml([
  {
    apiVersion: 'monitoring.coreos.com/v1',
    kind: 'ServiceMonitor',
    metadata: { name: 'operator-metrics-monitor' },
    spec: {},
  },
]);

export const inferencePoolCrd = crd('inferencepools.inference.networking.k8s.io', 'InferencePool', 'v1');
export const spiffeIdCrd = crd('clusterspiffeids.spire.spiffe.io', 'ClusterSPIFFEID', 'v1alpha1', { scope: 'Cluster' });
export const traefikCrd = crd('ingressroutetcps.traefik.io', 'IngressRouteTCP', 'v1alpha1');

export const argoCdInstall = toYaml([
  crd('applications.argoproj.io', 'Application', 'v1alpha1'),
  deployment('argocd-server', { 'app.kubernetes.io/part-of': 'argocd' }, idle),
]);

export const spireConfig = `apiVersion: v1
kind: ConfigMap
metadata: { name: spire-server }
data:
  server.conf: |
    {
      "trust_domain": {{ quote .Values.global.spire.trustDomain }}
    }
`;
