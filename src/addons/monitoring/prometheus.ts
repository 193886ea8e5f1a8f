import { randomBytes } from 'node:crypto';
import { isWaived } from '../../engine/findings.ts';
import { secret } from '../../engine/redact.ts';
import type { Kube } from '../../kube/client.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { findRelease, valuesOf } from '../../kube/helm/release.ts';
import { encodeSecret, MEBIBYTE, named, OURS, quantity, SECRETS, SERVICES } from '../../kube/objects.ts';
import { NO_WEBHOOK } from '../../settings/table/alerts.ts';
import type { Settings } from '../../settings/table.ts';
import { type Addon, type AddonContext, AGENT_NAMESPACES, findWorkload, pinnedChart, requesting } from '../addon.ts';
import { alertValues, mountsHostMetrics } from '../alerts/values.ts';
import { readWebhook } from '../alerts/webhook.ts';
import { targetFindings, verifyStep } from './health.ts';
import { ENDPOINTS, GRAFANA_SECRET, KEEP, STACK } from './names.ts';
import { GRAFANA_SIDECAR, RELOADER, REQUESTS, SIZES } from './sizes.ts';
import { readStorage } from './storage.ts';

/** Local volumes do not enforce their size, so Prometheus limits itself. The remaining space is for compaction. */
const SHARE_OF_VOLUME = 0.8;

export const EXISTING_CHECK = 'monitoring.existing';

/** What the three releases of monitoring have in common. */
export const MONITORING = {
  setting: 'monitoring',
  scope: 'app',
  namespace: (settings) => settings.monitoringNamespace,
  // node-exporter reads from the host, which Pod Security forbids unless the namespace is labelled privileged.
  namespaceLabels: { 'pod-security.kubernetes.io/enforce': 'privileged' },
  readStorage,
  async findExisting(kube, settings) {
    const stack = await findRelease(kube, { name: STACK, namespace: settings.monitoringNamespace });
    if (stack || isWaived(EXISTING_CHECK, settings)) return undefined;
    return findWorkload(kube, /(^|\/)prometheus(-operator)?([:@]|$)/);
  },
} satisfies Partial<Addon>;

export const PROMETHEUS_STACK: Addon = {
  ...MONITORING,
  name: STACK,
  title: 'Prometheus and Grafana',
  chart: pinnedChart(STACK, 'https://prometheus-community.github.io/helm-charts'),
  agentNamespace: AGENT_NAMESPACES.monitoring,
  isPrepared: hasGrafanaPassword,
  prepare: (kube, { namespace }) => createGrafanaPassword(kube, namespace),
  verifyStep,
  readAlertContext,
  lastValues: alertValues,
  findings: targetFindings,
  // A Grafana from auto-install has its password in a Secret that Helm deletes. It is copied, since the volume is kept.
  async saveData(kube, namespace) {
    const { data } = (await kube.get(SECRETS, ENDPOINTS.grafana.service, namespace)) ?? {};
    if (data?.[GRAFANA_SECRET.passwordKey]) await createGrafanaPassword(kube, namespace, data);
  },
  // The operator creates this Service itself, without an owner reference.
  leftBehind: [named(SERVICES, `${STACK}-kubelet`, 'kube-system')],
  values(context) {
    const { size } = context;
    // A pod can rarely scrape these components, and the chart's rules would always report them as down.
    const controlPlane = { enabled: false };
    return {
      kubeControllerManager: controlPlane,
      kubeScheduler: controlPlane,
      kubeEtcd: controlPlane,
      kubeProxy: controlPlane,
      prometheusOperator: {
        ...requesting(REQUESTS.operator[size]),
        prometheusConfigReloader: requesting(RELOADER),
        // The operator checks rules itself, and a webhook would need two more Jobs and their image.
        admissionWebhooks: { enabled: false },
        tls: { enabled: false },
      },
      prometheus: { prometheusSpec: prometheusSpec(context) },
      alertmanager: {
        alertmanagerSpec: {
          ...requesting(REQUESTS.alertmanager[size]),
          ...claimed('storage', 'alertmanager', context),
        },
      },
      grafana: grafana(context),
      'kube-state-metrics': requesting(REQUESTS.stateMetrics[size]),
      // On the host network, node-exporter would respond to anyone who can reach the node.
      'prometheus-node-exporter': { ...requesting(REQUESTS.nodeExporter[size]), hostNetwork: false },
    };
  },
};

async function readAlertContext(kube: Kube, cluster: Cluster, settings: Settings): Promise<Partial<AddonContext>> {
  const namespace = settings.monitoringNamespace;
  const stored = settings.alertWebhook === NO_WEBHOOK ? undefined : await readWebhook(kube, namespace);
  const webhook = stored && { format: stored.format, revision: stored.revision, hasCa: stored.hasCa };
  if (cluster.capabilities.ours || cluster.type === 'k3s') return { webhook, readsHostMetrics: true };
  // No directory is created on the nodes of an existing cluster, unless an install on its k3s server has enabled that.
  const release = await findRelease(kube, { name: STACK, namespace });
  return { webhook, readsHostMetrics: !!release && mountsHostMetrics(valuesOf(release)) };
}

function volumeSize(volume: 'prometheus' | 'alertmanager' | 'grafana', { size, volumes }: AddonContext): string {
  return volumes?.[volume] ?? SIZES[size].volumes[volume];
}

function claimed(key: string, volume: 'prometheus' | 'alertmanager', context: AddonContext): object {
  if (!context.settings.monitoringPersistence) return {};
  const spec = {
    accessModes: ['ReadWriteOnce'],
    storageClassName: context.settings.monitoringStorageClass,
    resources: { requests: { storage: volumeSize(volume, context) } },
  };
  return { [key]: { volumeClaimTemplate: { spec } } };
}

function prometheusSpec(context: AddonContext): object {
  const sizing = SIZES[context.size];
  return {
    ...requesting(REQUESTS.prometheus[context.size]),
    ...claimed('storageSpec', 'prometheus', context),
    scrapeInterval: sizing.scrapeInterval,
    retention: `${context.retentionDays ?? sizing.retentionDays}d`,
    retentionSize: `${Math.floor((quantity(volumeSize('prometheus', context)) * SHARE_OF_VOLUME) / MEBIBYTE)}MiB`,
    // Prometheus also selects the user's own monitors and rules, regardless of their labels.
    serviceMonitorSelectorNilUsesHelmValues: false,
    podMonitorSelectorNilUsesHelmValues: false,
    ruleSelectorNilUsesHelmValues: false,
    probeSelectorNilUsesHelmValues: false,
    scrapeConfigSelectorNilUsesHelmValues: false,
  };
}

function grafana(context: AddonContext): object {
  const { settings, size } = context;
  const { name: existingSecret, ...keys } = GRAFANA_SECRET;
  const { service, port } = ENDPOINTS.loki;
  return {
    ...requesting(REQUESTS.grafana[size]),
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
        size: volumeSize('grafana', context),
        storageClassName: settings.monitoringStorageClass,
        annotations: { 'helm.sh/resource-policy': 'keep' },
      },
    }),
  };
}

async function hasGrafanaPassword(kube: Kube, namespace: string): Promise<boolean> {
  return !!(await kube.get(SECRETS, GRAFANA_SECRET.name, namespace));
}

/** The password is created once, outside Helm, since Grafana stores it at its first start and ignores later changes. */
async function createGrafanaPassword(kube: Kube, namespace: string, known?: Record<string, string>): Promise<void> {
  if (await hasGrafanaPassword(kube, namespace)) return;
  const { name, userKey, passwordKey } = GRAFANA_SECRET;
  const data =
    known ?? encodeSecret({ [userKey]: 'admin', [passwordKey]: secret(randomBytes(18).toString('base64url')) });
  await kube.create({ ...named(SECRETS, name), metadata: { name, namespace, labels: { ...OURS, ...KEEP } }, data });
}
