// The kube-prometheus-stack values for alerts. Helm replaces lists instead of merging them, so these values are applied
// after the user's values, and each list here also contains the user's entries.

import { isMap, mergeValues, type Values, valueAt } from '../../engine/values.ts';
import { METRICS_DIRECTORY } from '../../host/metrics.ts';
import type { AddonContext } from '../addon.ts';
import { ruleGroup } from './rules.ts';
import { URL_KEY, WEBHOOK_SECRET, type WebhookFormat, type WebhookWiring } from './webhook.ts';

export const RECEIVER = 'slipway-webhook';
/** The test alert has its own receiver, so that Alertmanager counts its deliveries separately from real alerts. */
export const TEST_RECEIVER = 'slipway-webhook-test';
export const TEST_ALERT = 'SlipwayTestAlert';
/**
 * This pod annotation restarts Alertmanager when the URL changes. A mounted Secret takes a minute or more to update.
 */
export const WEBHOOK_REVISION = 'slipway/webhook-revision';

/** The operator mounts each of an Alertmanager's `secrets` here. */
const MOUNTED = `/etc/alertmanager/secrets/${WEBHOOK_SECRET}`;
const TEXTFILES = '/host/slipway-metrics';
const METRICS_VOLUME = 'slipway-metrics';
/** Slipway's arguments replace the chart's default arguments, so this one repeats the exclusion of pod mounts. */
const NO_POD_MOUNTS =
  '--collector.filesystem.mount-points-exclude=^/(dev|proc|sys|run|var/lib/(docker|kubelet)/.+)($|/)';

function listAt<T = Values>(values: unknown, path: string): T[] | undefined {
  const found = valueAt(values, ...path.split('.'));
  return Array.isArray(found) ? found : undefined;
}

/** Returns the user's list at a path, with Slipway's entries appended. */
function appended(users: Values, path: string, ...ours: unknown[]): Values {
  const list = [...new Set([...(listAt(users, path) ?? []), ...ours])];
  return path.split('.').reduceRight<unknown>((inner, key) => ({ [key]: inner }), list) as Values;
}

/** Escapes a value that the chart renders as a template. */
const asText = (text: string): string => text.replaceAll('{{', '{{`{{`}}');

export function alertValues({ settings, webhook, readsHostMetrics }: AddonContext, users: Values): Values {
  const seesAgent = settings.agent && valueAt(users, 'kubeStateMetrics', 'enabled') !== false;
  const groups = [ruleGroup(seesAgent ? settings.namespace : undefined)];
  return mergeValues([
    // The chart reads the list only when the map is empty.
    listAt(users, 'additionalPrometheusRules') && !users.additionalPrometheusRulesMap
      ? appended(users, 'additionalPrometheusRules', { name: 'slipway', groups })
      : { additionalPrometheusRulesMap: { slipway: { groups } } },
    // Without this, every alert would identify the node by a pod's IP address.
    appended(users, 'prometheus-node-exporter.prometheus.monitor.relabelings', {
      sourceLabels: ['__meta_kubernetes_pod_node_name'],
      targetLabel: 'instance',
    }),
    appended(users, 'prometheus.additionalPodMonitors', {
      name: 'slipway-cert-manager',
      namespaceSelector: { any: true },
      selector: {
        matchLabels: { 'app.kubernetes.io/name': 'cert-manager', 'app.kubernetes.io/component': 'controller' },
      },
      podMetricsEndpoints: [{ port: 'http-metrics', honorLabels: true }],
    }),
    ...(readsHostMetrics ? textfileValues(users) : []),
    ...(webhook && !whyNotWired(users) ? webhookValues(webhook, settings.clusterName, users) : []),
  ]);
}

function textfileValues(users: Values): Values[] {
  const args = 'prometheus-node-exporter.extraArgs';
  return [
    appended(
      users,
      args,
      ...(listAt(users, args) ? [] : [NO_POD_MOUNTS]),
      `--collector.textfile.directory=${TEXTFILES}`,
    ),
    appended(users, 'prometheus-node-exporter.extraHostVolumeMounts', {
      name: METRICS_VOLUME,
      hostPath: METRICS_DIRECTORY,
      // node-exporter reports an error if the directory is missing, so the kubelet creates it, as root.
      type: 'DirectoryOrCreate',
      mountPath: TEXTFILES,
      readOnly: true,
    }),
  ];
}

/** Whether a release with these values mounts the hosts' metrics. */
export function mountsHostMetrics(values: Values): boolean {
  return !!listAt(values, 'prometheus-node-exporter.extraHostVolumeMounts')?.some(
    ({ name }) => name === METRICS_VOLUME,
  );
}

/** Returns why the user's values prevent Slipway from configuring the webhook, as the end of a sentence. */
export function whyNotWired(users: Values): string | undefined {
  const at = (path: string): unknown => valueAt(users, 'alertmanager', ...path.split('.'));
  if (at('enabled') === false) return 'your values turn Alertmanager off';
  const replacing = [
    typeof at('config') === 'string' && 'config as a string',
    !!at('tplConfig') && !!at('stringConfig') && 'stringConfig',
    ...['useExistingSecret', 'configSecret', 'alertmanagerConfiguration.name'].map(
      (key) => !!at(`alertmanagerSpec.${key}`) && `alertmanagerSpec.${key}`,
    ),
  ].find(Boolean);
  return replacing
    ? `your values replace Alertmanager's whole configuration, with alertmanager.${replacing}`
    : undefined;
}

function webhookValues({ format, revision, hasCa }: WebhookWiring, clusterName: string, users: Values): Values[] {
  const { config, tplConfig } = isMap(users.alertmanager) ? users.alertmanager : {};
  const hasOwnLabel = valueAt(users, 'prometheus', 'prometheusSpec', 'externalLabels', 'cluster') !== undefined;
  return [
    {
      alertmanager: {
        config: {
          route: { routes: routes(config) },
          receivers: receivers(config, format, tplConfig ? asText : String),
        },
        alertmanagerSpec: {
          podMetadata: { annotations: { [WEBHOOK_REVISION]: revision } },
          ...(hasCa && { containers: trustingCa(listAt(users, 'alertmanager.alertmanagerSpec.containers') ?? []) }),
        },
      },
    },
    appended(users, 'alertmanager.alertmanagerSpec.secrets', WEBHOOK_SECRET),
    appended(users, 'alertmanager.enableFeatures', 'receiver-name-in-metrics'),
    // Several clusters may share one channel.
    hasOwnLabel ? {} : { prometheus: { prometheusSpec: { externalLabels: { cluster: asText(clusterName) } } } },
  ];
}

function routes(config: unknown): object[] {
  const usersRoutes = listAt(config, 'route.routes') ?? [{ receiver: 'null', matchers: ['alertname = "Watchdog"'] }];
  return [
    {
      receiver: TEST_RECEIVER,
      matchers: [`alertname = "${TEST_ALERT}"`],
      group_by: ['alertname', 'test'],
      group_wait: '1s',
      // Alertmanager stops retrying a notification after this interval.
      group_interval: '20s',
      repeat_interval: '1h',
    },
    {
      receiver: RECEIVER,
      // Watchdog and InfoInhibitor, which fire on a healthy cluster, have the severity none.
      matchers: ['severity !~ "none|info"'],
      group_by: ['alertname', 'namespace'],
      continue: true,
    },
    // An alert that matches a route is no longer sent to the root receiver, so this route replaces the root route.
    { receiver: valueAt(config, 'route', 'receiver') ?? 'null', routes: usersRoutes },
  ];
}

function receivers(config: unknown, format: WebhookFormat, template: (text: string) => string): object[] {
  const file = `${MOUNTED}/${URL_KEY}`;
  // A redirect to a login page would count as a delivery. This key replaces the global one, which may set a proxy.
  const http_config = { follow_redirects: false, ...(valueAt(config, 'global', 'http_config') as object) };
  const receiver = (name: string, send_resolved: boolean): object => {
    const common = { send_resolved, http_config };
    if (format === 'webhook') return { name, webhook_configs: [{ url_file: file, ...common }] };
    if (format === 'teams') return { name, msteamsv2_configs: [{ webhook_url_file: file, ...common }] };
    // The default message has no text, and links to an address that only the cluster can reach.
    const text = template('{{ range .Alerts }}{{ or .Annotations.description .Annotations.summary }}\n{{ end }}');
    const title_link = template('{{ .CommonAnnotations.runbook_url }}');
    return { name, slack_configs: [{ api_url_file: file, ...common, text, title_link }] };
  };
  const theirs = (listAt(config, 'receivers') ?? []).filter(
    (each) => ![RECEIVER, TEST_RECEIVER].includes(`${each?.name}`),
  );
  return [
    ...(theirs.some((each) => each?.name === 'null') ? [] : [{ name: 'null' }]),
    ...theirs,
    receiver(RECEIVER, true),
    receiver(TEST_RECEIVER, false),
  ];
}

/** SSL_CERT_DIR adds the CA to the image's CAs. Alertmanager's `ca_file` would replace them. */
function trustingCa(containers: Values[]): Values[] {
  const own = containers.find(({ name }) => name === 'alertmanager') ?? { name: 'alertmanager' };
  const env = listAt(own, 'env') ?? [];
  if (env.some(({ name }) => name === 'SSL_CERT_DIR')) return containers;
  return [
    ...containers.filter((each) => each !== own),
    { ...own, env: [...env, { name: 'SSL_CERT_DIR', value: MOUNTED }] },
  ];
}
