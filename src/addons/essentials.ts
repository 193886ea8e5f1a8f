import { INGRESS_NODE_PORTS } from '../host/facts/ports.ts';
import { API_SERVICES, CERTIFICATES, INGRESS_CLASSES } from '../kube/objects.ts';
import { type Addon, AGENT_NAMESPACES, findWorkload, pinnedChart, requesting } from './addon.ts';

const BUNDLED = 'it is bundled with the cluster';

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
  // The kubelets of kind and minikube have self-signed certificates. This is not assumed for an existing cluster.
  values: ({ capabilities }) => ({
    ...requesting([25, 64]),
    ...(capabilities.ours && { args: ['--kubelet-insecure-tls'] }),
  }),
};

/** By default the chart pulls the image at every start, which fails when no registry is reachable. */
const VPA_PART = { ...requesting([10, 64]), image: { pullPolicy: 'IfNotPresent' } };

export const VPA: Addon = {
  name: 'vpa',
  title: 'the Vertical Pod Autoscaler',
  setting: 'vpa',
  scope: 'cluster',
  chart: pinnedChart('vpa', 'https://charts.fairwinds.com/stable'),
  // Auto-install adds a second VPA and edits CoreDNS, unless it finds this VPA in the agent's system namespace.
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
  // The agent's namespace is not used, since every uninstall deletes it.
  namespace: () => 'traefik',
  agentNamespace: AGENT_NAMESPACES.system,
  providedBy({ autoInstall }, capabilities) {
    if (autoInstall) return "the agent's auto-install installs its own Traefik";
    return capabilities.ingress ? BUNDLED : undefined;
  },
  findExisting: async (kube) => (await kube.list(INGRESS_CLASSES))[0],
  // The chart's defaults serve IngressRouteTCP on `websecure`, which is all that TLS passthrough needs.
  values: ({ capabilities }) => ({
    ...requesting([25, 64]),
    global: { checkNewVersion: false },
    // Nothing is known about a cluster that Slipway did not create, so it gets the chart's default LoadBalancer.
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
  // The values are the same at every size, so that `install` and the apps that need cert-manager never revert each
  // other.
  values: () => ({
    crds: { enabled: true },
    ...requesting([10, 48]),
    webhook: requesting([10, 32]),
    cainjector: requesting([10, 64]),
  }),
} satisfies Addon;
