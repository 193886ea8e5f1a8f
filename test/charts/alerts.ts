// What Slipway relies on for alerts, checked against what kube-prometheus-stack renders.
import { RECEIVER, TEST_RECEIVER, WEBHOOK_REVISION } from '../../src/addons/alerts/values.ts';
import { WEBHOOK_SECRET } from '../../src/addons/alerts/webhook.ts';
import { STACK } from '../../src/addons/monitoring/names.ts';
import { readKubeYaml } from '../../src/engine/yaml.ts';
import { METRICS_DIRECTORY } from '../../src/host/metrics.ts';

/** Each claim is its subject, what was rendered, and what should have been. */
export function alertClaims(objects, { settings, offers }) {
  const find = (kind, name) => objects.find((each) => each.kind === kind && each.metadata.name === name);
  const exporter = find('DaemonSet', `${STACK}-prometheus-node-exporter`).spec.template.spec;
  const volume = exporter.volumes.find(({ hostPath }) => hostPath?.path === METRICS_DIRECTORY);
  const mount = exporter.containers[0].volumeMounts.find(({ name }) => name === volume?.name);
  const reads = exporter.containers[0].args.includes(`--collector.textfile.directory=${mount?.mountPath}`);
  const { relabelings } = find('ServiceMonitor', `${STACK}-prometheus-node-exporter`).spec.endpoints[0];
  const rules = find('PrometheusRule', `${STACK}-slipway`)?.spec.groups[0].rules ?? [];
  const always = [
    ["node-exporter's reading of the hosts' metrics", reads && mount.readOnly, offers.ours],
    ["the label for node-exporter's node", relabelings?.at(-1).targetLabel, 'instance'],
    ["the number of Slipway's rules", rules.length, 7],
    ["a rule's template", rules[0]?.annotations.description.includes('{{ $labels.instance }}'), true],
  ];
  if (!settings.alertWebhook) return always;

  const { metadata, spec } = objects.find(({ kind }) => kind === 'Alertmanager');
  const text = atob(find('Secret', `alertmanager-${metadata.name}`).data['alertmanager.yaml']);
  const [{ receivers, route }] = readKubeYaml(text);
  return [
    ...always,
    ["the webhook's address in what is rendered", (JSON.stringify(objects) + text).includes('planted-secret'), false],
    ["Alertmanager's Secrets", spec.secrets, [WEBHOOK_SECRET]],
    ["Alertmanager's features", spec.enableFeatures, ['receiver-name-in-metrics']],
    ["the annotations of Alertmanager's pod", Object.keys(spec.podMetadata.annotations), [WEBHOOK_REVISION]],
    ["Alertmanager's own CA", spec.containers?.[0].env[0].name, settings.caFile && 'SSL_CERT_DIR'],
    ["Alertmanager's receivers", receivers.map(({ name }) => name), ['null', RECEIVER, TEST_RECEIVER]],
    ["Alertmanager's routes", route.routes.map(({ receiver }) => receiver), [TEST_RECEIVER, RECEIVER, route.receiver]],
    [
      "the cluster's label",
      find('Prometheus', `${STACK}-prometheus`).spec.externalLabels,
      { cluster: settings.clusterName },
    ],
  ];
}

/** Our monitor must find the port of cert-manager's controller, and of no other pod. */
export function certManagerClaims(stack, certManager) {
  const { selector, podMetricsEndpoints } = stack.find(({ kind }) => kind === 'PodMonitor').spec;
  const scraped = certManager
    .filter(({ kind }) => kind === 'Deployment')
    .filter(({ spec: { template } }) =>
      Object.entries(selector.matchLabels).every(([label, value]) => template.metadata.labels[label] === value),
    )
    .filter(({ spec }) =>
      spec.template.spec.containers[0].ports?.some(({ name }) => name === podMetricsEndpoints[0].port),
    );
  return [['what is scraped of cert-manager', scraped.map(({ metadata }) => metadata.name), ['cert-manager']]];
}
