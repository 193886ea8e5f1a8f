import { PINNED_CHARTS } from '../../download/versions.ts';
import { MEBIBYTE, quantity } from '../../kube/objects.ts';
import { type Addon, type AddonContext, AGENT_NAMESPACES, requesting } from '../addon.ts';
import { ENDPOINTS, GRAFANA_SECRET, STACK } from './names.ts';
import { GRAFANA_SIDECAR, RELOADER, SIZES } from './sizes.ts';

/** Local volumes do not enforce their size, so Prometheus must; the rest is room for compaction. */
const SHARE_OF_VOLUME = 0.8;

export const PROMETHEUS_STACK: Addon = {
  name: STACK,
  title: 'Prometheus and Grafana',
  setting: 'monitoring',
  scope: 'app',
  chart: {
    repository: 'https://prometheus-community.github.io/helm-charts',
    name: STACK,
    version: PINNED_CHARTS[STACK],
  },
  namespace: (settings) => settings.monitoringNamespace,
  agentNamespace: AGENT_NAMESPACES.monitoring,
  values(profile) {
    const { requests } = SIZES[profile.size];
    // A pod can seldom scrape these, and the chart's rules would report them down for ever.
    const controlPlane = { enabled: false };
    return {
      kubeControllerManager: controlPlane,
      kubeScheduler: controlPlane,
      kubeEtcd: controlPlane,
      kubeProxy: controlPlane,
      prometheusOperator: {
        ...requesting(requests.operator),
        prometheusConfigReloader: requesting(RELOADER),
        // The operator checks rules itself, and a webhook would need two more Jobs and their image.
        admissionWebhooks: { enabled: false },
        tls: { enabled: false },
      },
      prometheus: { prometheusSpec: prometheusSpec(profile) },
      alertmanager: {
        alertmanagerSpec: { ...requesting(requests.alertmanager), ...claimed('storage', 'alertmanager', profile) },
      },
      grafana: grafana(profile),
      'kube-state-metrics': requesting(requests.stateMetrics),
      // On the host's network it would answer anyone who can reach the node.
      'prometheus-node-exporter': { ...requesting(requests.nodeExporter), hostNetwork: false },
    };
  },
};

function volumeSize(volume: 'prometheus' | 'alertmanager' | 'grafana', { size, volumes }: AddonContext): string {
  return volumes?.[volume] ?? SIZES[size].volumes[volume];
}

function claimed(key: string, volume: 'prometheus' | 'alertmanager', profile: AddonContext): object {
  if (!profile.settings.monitoringPersistence) return {};
  const spec = {
    accessModes: ['ReadWriteOnce'],
    storageClassName: profile.settings.monitoringStorageClass,
    resources: { requests: { storage: volumeSize(volume, profile) } },
  };
  return { [key]: { volumeClaimTemplate: { spec } } };
}

function prometheusSpec(profile: AddonContext): object {
  const sizing = SIZES[profile.size];
  return {
    ...requesting(sizing.requests.prometheus),
    ...claimed('storageSpec', 'prometheus', profile),
    scrapeInterval: sizing.scrapeInterval,
    retention: `${profile.retentionDays ?? sizing.retentionDays}d`,
    retentionSize: `${Math.floor((quantity(volumeSize('prometheus', profile)) * SHARE_OF_VOLUME) / MEBIBYTE)}MiB`,
    // Users' own monitors and rules count, whatever their labels.
    serviceMonitorSelectorNilUsesHelmValues: false,
    podMonitorSelectorNilUsesHelmValues: false,
    ruleSelectorNilUsesHelmValues: false,
    probeSelectorNilUsesHelmValues: false,
    scrapeConfigSelectorNilUsesHelmValues: false,
  };
}

function grafana(profile: AddonContext): object {
  const { settings, size } = profile;
  const { name: existingSecret, ...keys } = GRAFANA_SECRET;
  const { service, port } = ENDPOINTS.loki;
  return {
    ...requesting(SIZES[size].requests.grafana),
    sidecar: requesting(GRAFANA_SIDECAR),
    admin: { existingSecret, ...keys },
    service: { port: ENDPOINTS.grafana.port },
    additionalDataSources: [
      { name: 'Loki', uid: 'loki', type: 'loki', access: 'proxy', url: `http://${service}:${port}` },
    ],
    // Two Grafanas cannot share one volume or its database.
    deploymentStrategy: { type: 'Recreate' },
    ...(settings.monitoringPersistence && {
      persistence: {
        enabled: true,
        size: volumeSize('grafana', profile),
        storageClassName: settings.monitoringStorageClass,
        annotations: { 'helm.sh/resource-policy': 'keep' },
      },
    }),
  };
}
