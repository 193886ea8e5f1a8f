const READ = ['get', 'list', 'watch'];
const FULL = [...READ, 'create', 'update', 'patch', 'delete'];

const rule = (group: string, resources: string, verbs: string[]) => ({
  apiGroups: [group],
  resources: resources.split(' '),
  verbs,
});
const withStatus = (resources: string): string => resources.replace(/\S+/g, '$& $&/status');
const withChildren = (paths: string[]): string[] => paths.flatMap((path) => [path, `${path}/*`]);

/**
 * The union of what the vendor's script, manifest and chart grant. PipeOps acts with these RBAC permissions, which are
 * equivalent to cluster-admin.
 */
export const AGENT_RULES: object[] = [
  rule('', 'nodes nodes/status namespaces pods pods/log pods/status services serviceaccounts endpoints', FULL),
  rule('', 'configmaps secrets events persistentvolumes persistentvolumeclaims', FULL),
  rule('', 'resourcequotas limitranges replicationcontrollers', READ),
  // Unless one rule has both resources and both verbs, the agent edits its own role at every start.
  rule('', 'pods/exec pods/portforward services/proxy', ['get', 'create']),
  rule('apps', `${withStatus('deployments replicasets daemonsets statefulsets')} deployments/scale`, FULL),
  rule('extensions', `${withStatus('deployments replicasets ingresses')} deployments/scale`, FULL),
  rule('batch', withStatus('jobs cronjobs'), FULL),
  rule('networking.k8s.io', 'ingresses ingresses/status ingressclasses networkpolicies', FULL),
  rule('rbac.authorization.k8s.io', 'roles rolebindings clusterroles clusterrolebindings', [
    ...FULL,
    'bind',
    'escalate',
  ]),
  rule('apiextensions.k8s.io', 'customresourcedefinitions', FULL),
  rule('apiregistration.k8s.io', 'apiservices', FULL),
  rule('autoscaling', 'horizontalpodautoscalers', FULL),
  rule('admissionregistration.k8s.io', 'mutatingwebhookconfigurations validatingwebhookconfigurations', FULL),
  rule('storage.k8s.io', 'storageclasses volumeattachments', [...READ, 'update', 'patch']),
  rule('metrics.k8s.io', 'nodes pods', ['get', 'list']),
  rule('certificates.k8s.io', 'certificatesigningrequests', READ),
  rule('coordination.k8s.io', 'leases', READ),
  rule('policy', 'poddisruptionbudgets podsecuritypolicies', [...READ, 'use']),
  rule(
    'monitoring.coreos.com',
    'alertmanagers alertmanagerconfigs prometheuses prometheusrules servicemonitors podmonitors probes thanosrulers',
    FULL,
  ),
  rule(
    'traefik.io',
    'middlewares middlewaretcps ingressroutes ingressroutetcps ingressrouteudps traefikservices',
    FULL,
  ),
  rule('traefik.io', 'serverstransports serverstransporttcps tlsoptions tlsstores', FULL),
  rule('networking.istio.io', 'virtualservices destinationrules gateways', FULL),
  rule('gateway.networking.k8s.io', 'gateways tcproutes udproutes', FULL),
  {
    nonResourceURLs: [
      '/',
      '/metrics',
      '/version',
      ...withChildren(['/api', '/apis', '/healthz', '/livez', '/readyz', '/openapi']),
    ],
    verbs: ['get', 'post', 'put', 'patch', 'delete'],
  },
];
