import { mergeValues, valueAt } from '../../engine/values.ts';
import { removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { findRelease, type Release } from '../../kube/helm/release.ts';
import { STATEFUL_SETS } from '../../kube/objects.ts';
import { type Addon, AGENT_NAMESPACES, pinnedChart, requesting } from '../addon.ts';
import { ENDPOINTS, STACK } from './names.ts';
import { MONITORING } from './prometheus.ts';
import { RELOADER, REQUESTS, SIZES } from './sizes.ts';

const OFF = { enabled: false };
const NONE = { replicas: 0 };

export const LOKI: Addon = {
  ...MONITORING,
  name: 'loki',
  title: 'Loki',
  chart: pinnedChart('loki', 'https://grafana-community.github.io/helm-charts'),
  agentNamespace: AGENT_NAMESPACES.monitoring,
  // The logs are only useful with the Grafana that Slipway installs.
  companions: [STACK],
  prepare: replaceStatefulSet,
  values: ({ settings, size, volumes, retentionDays = SIZES[size].retentionDays }) => ({
    deploymentMode: 'Monolithic',
    loki: {
      auth_enabled: false,
      commonConfig: { replication_factor: 1 },
      storage: { type: 'filesystem' },
      // Loki reads stored logs with this schema, so a change must be a new entry with a later date.
      schemaConfig: {
        configs: [
          {
            from: '2024-04-01',
            store: 'tsdb',
            object_store: 'filesystem',
            schema: 'v13',
            index: { prefix: 'index_', period: '24h' },
          },
        ],
      },
      limits_config: { retention_period: `${retentionDays * 24}h` },
      compactor: { retention_enabled: true, delete_request_store: 'filesystem' },
      analytics: { reporting_enabled: false },
    },
    singleBinary: {
      replicas: 1,
      ...requesting(REQUESTS.loki[size]),
      persistence: settings.monitoringPersistence
        ? {
            size: volumes?.loki ?? SIZES[size].volumes.loki,
            storageClass: settings.monitoringStorageClass,
            enableStatefulSetAutoDeletePVC: false,
          }
        : OFF,
    },
    read: NONE,
    write: NONE,
    backend: NONE,
    gateway: OFF,
    chunksCache: OFF,
    resultsCache: OFF,
    lokiCanary: OFF,
    test: OFF,
    sidecar: { rules: OFF },
  }),
};

/** Kubernetes cannot add or remove a StatefulSet's volume, so the StatefulSet is recreated. Its PVC is kept. */
async function replaceStatefulSet(kube: Kube, release: Release): Promise<void> {
  const isPersistent = valueAt(mergeValues(release.values), 'singleBinary', 'persistence', 'enabled') !== false;
  const set = (await findRelease(kube, release)) && (await kube.get(STATEFUL_SETS, release.name, release.namespace));
  if (!set || !!set.spec?.volumeClaimTemplates?.length === isPersistent) return;
  if (set.spec?.persistentVolumeClaimRetentionPolicy?.whenDeleted !== 'Delete') await removeAll(kube, [set]);
}

const meta = (...fields: string[]): string[] => fields.map((field) => `__meta_kubernetes_${field}`);
const podLabels = (name: string): string[] => meta(`pod_label_app_kubernetes_io_${name}`, `pod_label_${name}`);

/** Sets a label to the first of the sources that has a value. */
const firstOf = (label: string, sources: string[]): object => ({
  source_labels: sources,
  regex: ';*([^;]+).*',
  target_label: label,
});

/** The labels that Promtail sets, which queries written for PipeOps' own stack expect, plus `node`. */
const RELABELING = [
  // A ReplicaSet's name ends in a hash, which changes with each rollout.
  { source_labels: meta('pod_controller_name'), regex: '(.+?)(-[0-9a-f]{8,10})?', target_label: '__tmp_workload' },
  firstOf('app', [...meta('pod_label_app_kubernetes_io_name', 'pod_label_app'), '__tmp_workload', ...meta('pod_name')]),
  firstOf('instance', podLabels('instance')),
  firstOf('component', podLabels('component')),
  firstOf('namespace', meta('namespace')),
  firstOf('pod', meta('pod_name')),
  firstOf('container', meta('pod_container_name')),
  firstOf('node', meta('pod_node_name')),
  firstOf('node_name', meta('pod_node_name')),
  { source_labels: ['namespace', 'app'], separator: '/', target_label: 'job' },
];

/** Logs are read through the API, which works with every container runtime and needs no host path. */
function alloyConfig(): string {
  const rules = RELABELING.map((rule) => {
    const attributes = Object.entries(rule).map(([name, value]) => `    ${name} = ${JSON.stringify(value)}\n`);
    return `  rule {\n${attributes.join('')}  }`;
  });
  return `discovery.kubernetes "pods" {
  role = "pod"
  selectors {
    role  = "pod"
    field = "spec.nodeName=" + sys.env("K8S_NODE_NAME")
  }
}

discovery.relabel "pods" {
  targets = discovery.kubernetes.pods.targets
${rules.join('\n')}
}

loki.source.kubernetes "pods" {
  targets    = discovery.relabel.pods.output
  forward_to = [loki.write.local.receiver]
}

loki.write "local" {
  endpoint {
    url = "http://${ENDPOINTS.loki.service}:${ENDPOINTS.loki.port}/loki/api/v1/push"
  }
}
`;
}

export const ALLOY: Addon = {
  ...MONITORING,
  name: 'alloy',
  title: 'Alloy, which collects logs',
  chart: pinnedChart('alloy', 'https://grafana.github.io/helm-charts'),
  // A Loki that Slipway did not install has its own log collector.
  companions: [LOKI.name, STACK],
  values: ({ size }) => ({
    crds: { create: false },
    alloy: { ...requesting(REQUESTS.alloy[size]), enableReporting: false, configMap: { content: alloyConfig() } },
    configReloader: requesting(RELOADER),
    controller: { tolerations: [{ operator: 'Exists', effect: 'NoSchedule' }] },
  }),
};
