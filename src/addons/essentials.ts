import { INGRESS_NODE_PORTS } from '../host/facts/ports.ts';
import { API_SERVICES, CERTIFICATES, INGRESS_CLASSES } from '../kube/objects.ts';
import { type Addon, AGENT_NAMESPACES, findWorkload, pinnedChart, requesting } from './addon.ts';

const BUNDLED = 'it comes with the cluster';

export const METRICS_SERVER: Addon = {
  name: 'metrics-server',
  title: 'metrics-server',
  setting: 'metricsServer',
  scope: 'cluster',
  chart: pinnedChart('metrics-server', 'https://kubernetes-sigs.github.io/metrics-server'),
  namespace: () => 'kube-system',
  agentNamespace: 'kube-system',
  providedBy: (_, capabilities) => (capabilities.metricsServer ? BUNDLED : undefined),
  findExisting: (kube) => kube.get(API_SERVICES, 'v1beta1.metrics.k8s.io'),
  // The kubelets of kind and minikube sign their own certificates. Someone else's cluster is not assumed to.
  values: ({ capabilities }) => ({
    ...requesting([25, 64]),
    ...(capabilities.ours && { args: ['--kubelet-insecure-tls'] }),
  }),
};

/** The chart would pull at every start, which fails with no registry in reach. */
const VPA_PART = { ...requesting([10, 64]), image: { pullPolicy: 'IfNotPresent' } };

export const VPA: Addon = {
  name: 'vpa',
  title: 'the Vertical Pod Autoscaler',
  setting: 'vpa',
  scope: 'cluster',
  chart: pinnedChart('vpa', 'https://charts.fairwinds.com/stable'),
  // Auto-install adds a second one, and edits CoreDNS, unless it finds this one in its own namespace.
  namespace: ({ autoInstall }) => (autoInstall ? AGENT_NAMESPACES.system : 'kube-system'),
  agentNamespace: AGENT_NAMESPACES.system,
  findExisting: (kube) => findWorkload(kube, /vpa-recommender/),
  values: () => ({ recommender: VPA_PART, updater: VPA_PART, admissionController: { enabled: false } }),
};

export const TRAEFIK: Addon = {
  name: 'traefik',
  title: 'Traefik',
  setting: 'ingress',
  scope: 'cluster',
  chart: pinnedChart('traefik', 'https://traefik.github.io/charts'),
  // Not the agent's namespace, which goes with any uninstall.
  namespace: () => 'traefik',
  agentNamespace: AGENT_NAMESPACES.system,
  providedBy({ autoInstall }, capabilities) {
    if (autoInstall) return "it is left to the agent's auto-install, which would replace it";
    return capabilities.ingress ? BUNDLED : undefined;
  },
  findExisting: async (kube) => (await kube.list(INGRESS_CLASSES))[0],
  // The chart's defaults serve IngressRouteTCP on `websecure`, which is all that TLS passthrough needs.
  values: ({ capabilities }) => ({
    ...requesting([25, 64]),
    global: { checkNewVersion: false },
    // Of someone else's cluster nothing is known, so it gets the chart's LoadBalancer.
    ...(capabilities.ours &&
      !capabilities.loadBalancer && {
        service: { spec: { type: 'NodePort' } },
        ports: { web: { nodePort: INGRESS_NODE_PORTS.http }, websecure: { nodePort: INGRESS_NODE_PORTS.https } },
      }),
  }),
};

export const CERT_MANAGER = {
  name: 'cert-manager',
  title: 'cert-manager',
  setting: 'certManager',
  scope: 'cluster',
  chart: pinnedChart('cert-manager', 'https://charts.jetstack.io'),
  namespace: () => 'cert-manager',
  agentNamespace: 'cert-manager',
  findExisting: (kube) => findWorkload(kube, /cert-manager-controller/, /cert-?manager(-controller)?$/),
  usedBy: CERTIFICATES,
  // The same at every size, so that apps which install it and `install` never undo each other.
  values: () => ({
    crds: { enabled: true },
    ...requesting([10, 48]),
    webhook: requesting([10, 32]),
    cainjector: requesting([10, 64]),
  }),
} satisfies Addon;
