import { PINNED_CHARTS } from '../download/versions.ts';
import { INGRESS_NODE_PORTS } from '../host/facts/ports.ts';
import type { Release } from '../kube/helm/release.ts';
import { type Addon, AGENT_NAMESPACES, requesting } from './addon.ts';

const BUNDLED = 'it comes with the cluster';

export const METRICS_SERVER: Addon = {
  name: 'metrics-server',
  title: 'metrics-server',
  setting: 'metricsServer',
  scope: 'cluster',
  chart: {
    repository: 'https://kubernetes-sigs.github.io/metrics-server',
    name: 'metrics-server',
    version: PINNED_CHARTS['metrics-server'],
  },
  namespace: () => 'kube-system',
  agentNamespace: 'kube-system',
  providedBy: (_, offers) => (offers.metricsServer ? BUNDLED : undefined),
  // The kubelets of kind and minikube sign their own certificates. Someone else's cluster is not assumed to.
  values: ({ offers }) => ({ ...requesting([25, 64]), ...(offers.ours && { args: ['--kubelet-insecure-tls'] }) }),
};

/** The chart would pull at every start, which fails with no registry in reach. */
const VPA_PART = { ...requesting([10, 64]), image: { pullPolicy: 'IfNotPresent' } };

export const VPA: Addon = {
  name: 'vpa',
  title: 'the Vertical Pod Autoscaler',
  setting: 'vpa',
  scope: 'cluster',
  chart: { repository: 'https://charts.fairwinds.com/stable', name: 'vpa', version: PINNED_CHARTS.vpa },
  // Auto-install adds a second one, and edits CoreDNS, unless it finds this one in its own namespace.
  namespace: ({ autoInstall }) => (autoInstall ? AGENT_NAMESPACES.system : 'kube-system'),
  agentNamespace: AGENT_NAMESPACES.system,
  values: () => ({ recommender: VPA_PART, updater: VPA_PART, admissionController: { enabled: false } }),
};

export const TRAEFIK: Addon = {
  name: 'traefik',
  title: 'Traefik',
  setting: 'ingress',
  scope: 'cluster',
  chart: { repository: 'https://traefik.github.io/charts', name: 'traefik', version: PINNED_CHARTS.traefik },
  // Not the agent's namespace, which goes with any uninstall.
  namespace: () => 'traefik',
  agentNamespace: AGENT_NAMESPACES.system,
  providedBy({ autoInstall }, offers) {
    if (autoInstall) return "it is left to the agent's auto-install, which would replace it";
    return offers.ingress ? BUNDLED : undefined;
  },
  // The chart's defaults serve IngressRouteTCP on `websecure`, which is all that TLS passthrough needs.
  values: ({ offers }) => ({
    ...requesting([25, 64]),
    global: { checkNewVersion: false },
    // Of someone else's cluster nothing is known, so it gets the chart's LoadBalancer.
    ...(offers.ours &&
      !offers.loadBalancer && {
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
  chart: { repository: 'https://charts.jetstack.io', name: 'cert-manager', version: PINNED_CHARTS['cert-manager'] },
  namespace: () => 'cert-manager',
  agentNamespace: 'cert-manager',
  values: () => ({
    crds: { enabled: true },
    ...requesting([10, 48]),
    webhook: requesting([10, 32]),
    cainjector: requesting([10, 64]),
  }),
} satisfies Addon;

/** For the apps that need it. It is the same at every size, so that they and `install` never undo each other. */
export function certManagerRelease(): Release {
  const { name, namespace, scope, chart, values } = CERT_MANAGER;
  return { name, namespace: namespace(), scope, chart, values: [values()] };
}
