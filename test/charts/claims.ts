// What Slipway and its docs say of the charts, checked against what the charts render.
import { isDeepStrictEqual } from 'node:util';
import { CLAIM_NAMES, ENDPOINTS, GRAFANA_SECRET, STACK } from '../../src/addons/monitoring/names.ts';
import { SIZES, totalRequests } from '../../src/addons/monitoring/sizes.ts';
import { readKubeYaml } from '../../src/engine/yaml.ts';
import { INGRESS_NODE_PORTS } from '../../src/host/facts/ports.ts';
import { MEBIBYTE, quantity } from '../../src/kube/objects.ts';
import { alertClaims, certManagerClaims } from './alerts.ts';

const ofKind = (objects, ...kinds) => objects.filter(({ kind }) => kinds.includes(kind));
const find = (objects, kind, name) => ofKind(objects, kind).find(({ metadata }) => metadata.name === name);
const podsOf = (objects) =>
  ofKind(objects, 'Deployment', 'StatefulSet', 'DaemonSet').map(({ spec }) => spec.template.spec);
const containersOf = (objects) => podsOf(objects).flatMap(({ containers }) => containers);
const argsOf = (objects) => containersOf(objects).flatMap(({ args }) => args ?? []);

/** On one node. The operator gives each of its servers a reloader, which it sizes by its own flags. */
export function requestsOf(objects) {
  const flag = (name) =>
    argsOf(objects)
      .find((arg) => arg.startsWith(`--config-reloader-${name}-request=`))
      ?.split('=')[1];
  const requests = [
    ...containersOf(objects).map(({ resources }) => resources?.requests),
    ...ofKind(objects, 'Prometheus', 'Alertmanager').flatMap(({ spec }) => [
      spec.resources?.requests,
      { cpu: flag('cpu'), memory: flag('memory') },
    ]),
  ];
  const total = (resource) => requests.reduce((sum, each) => sum + quantity(each?.[resource]), 0);
  return { millicores: Math.round(total('cpu') * 1000), mebibytes: total('memory') / MEBIBYTE };
}

/** Each claim that will exist, by the name that Kubernetes and the operator give it. */
function claimsOf(objects) {
  const claims = ofKind(objects, 'PersistentVolumeClaim').map(({ metadata, spec }) => [metadata.name, spec]);
  for (const { metadata, spec } of ofKind(objects, 'StatefulSet')) {
    for (const each of spec.volumeClaimTemplates ?? [])
      claims.push([`${each.metadata.name}-${metadata.name}-0`, each.spec]);
  }
  for (const { kind, metadata, spec } of ofKind(objects, 'Prometheus', 'Alertmanager')) {
    const set = `${kind.toLowerCase()}-${metadata.name}`;
    if (spec.storage) claims.push([`${set}-db-${set}-0`, spec.storage.volumeClaimTemplate.spec]);
  }
  return Object.fromEntries(
    claims.map(([name, spec]) => [name, [spec.resources.requests.storage, spec.storageClassName]]),
  );
}

function monitoringClaims(objects, { settings, size }) {
  const { volumes, retentionDays } = SIZES[size];
  const persistent = settings.monitoringPersistence;
  const wantedClaims = Object.entries(persistent ? volumes : {}).map(([volume, storage]) => [
    CLAIM_NAMES[volume],
    [storage, settings.monitoringStorageClass],
  ]);
  const yamlIn = (name, key) => readKubeYaml(find(objects, 'ConfigMap', name).data[key])[0];
  const { datasources } = yamlIn(`${STACK}-grafana-datasource`, 'datasource.yaml');
  const sourceOf = (type) => datasources.find((source) => source.type === type)?.url;
  const loki = yamlIn('loki', 'config.yaml');
  const lokiPod = find(objects, 'StatefulSet', 'loki').spec;
  const rules = ofKind(objects, 'PrometheusRule').flatMap(({ spec }) => spec.groups.flatMap((group) => group.rules));
  const password = containersOf(objects)
    .flatMap(({ env }) => env ?? [])
    .find(({ name }) => name === 'GF_SECURITY_ADMIN_PASSWORD');
  const { name, passwordKey } = GRAFANA_SECRET;
  return [
    ...Object.values(ENDPOINTS).map(({ service, port }) => [
      `the first port of Service ${service}`,
      find(objects, 'Service', service)?.spec.ports[0].port,
      port,
    ]),
    ['the total of requests', requestsOf(objects), totalRequests(size)],
    ['the claims', claimsOf(objects), Object.fromEntries(wantedClaims)],
    [
      "the policy of Grafana's claim",
      find(objects, 'PersistentVolumeClaim', CLAIM_NAMES.grafana)?.metadata.annotations['helm.sh/resource-policy'],
      persistent ? 'keep' : undefined,
    ],
    ["the fate of Loki's claim", lokiPod.persistentVolumeClaimRetentionPolicy?.whenDeleted ?? 'Retain', 'Retain'],
    [
      'a place for Loki to write',
      lokiPod.template.spec.containers[0].volumeMounts.some((at) => at.mountPath === '/var/loki'),
      true,
    ],
    ["Prometheus's retention", ofKind(objects, 'Prometheus')[0].spec.retention, `${retentionDays}d`],
    [
      "Loki's retention",
      [loki.limits_config.retention_period, loki.compactor.retention_enabled],
      [`${retentionDays * 24}h`, true],
    ],
    ["Loki's login and replication", [loki.auth_enabled, loki.common.replication_factor], [false, 1]],
    ["Grafana's password", password?.valueFrom.secretKeyRef, { name, key: passwordKey }],
    ["Grafana's metrics", sourceOf('prometheus'), `http://${STACK}-prometheus.${settings.monitoringNamespace}:9090/`],
    ["Grafana's logs", sourceOf('loki'), 'http://loki:3100'],
    ["Alloy's target", find(objects, 'ConfigMap', 'alloy').data['config.alloy'].includes('"http://loki:3100/'), true],
    [
      'the variable by which Alloy finds its node',
      find(objects, 'DaemonSet', 'alloy').spec.template.spec.containers[0].env.some(
        (each) => each.name === 'K8S_NODE_NAME',
      ),
      true,
    ],
    [
      'alerts on a control plane that cannot be scraped',
      rules.some(({ alert }) => /^(Kube(Scheduler|ControllerManager|Proxy)Down|etcd)/.test(alert ?? '')),
      false,
    ],
  ];
}

function traefikClaims(objects, { offers }) {
  const { type, ports } = find(objects, 'Service', 'traefik').spec;
  return [
    [
      "Traefik's Service",
      [type, ...ports.map(({ nodePort }) => nodePort)],
      offers.loadBalancer || !offers.ours
        ? ['LoadBalancer', undefined, undefined]
        : ['NodePort', INGRESS_NODE_PORTS.http, INGRESS_NODE_PORTS.https],
    ],
    ["Traefik's class", !!find(objects, 'IngressClass', 'traefik'), true],
    ['the CRD for TLS passthrough', !!find(objects, 'CustomResourceDefinition', 'ingressroutetcps.traefik.io'), true],
    ['the provider for TLS passthrough', argsOf(objects).includes('--providers.kubernetescrd'), true],
  ];
}

/** `rendered` has each release's objects by its name. Returns what is not as claimed, in words. */
export function brokenClaims(rendered, profile) {
  const { traefik, ...inner } = rendered;
  const inside = Object.values(inner).flat();
  const isOpen = ({ hostNetwork, containers }) =>
    hostNetwork || containers.some(({ ports }) => ports?.some(({ hostPort }) => hostPort));
  const exposed = [
    ...ofKind(inside, 'Ingress', 'HTTPRoute'),
    ...ofKind(inside, 'Service').filter(({ spec }) => (spec.type ?? 'ClusterIP') !== 'ClusterIP'),
    ...inside.filter((object) => podsOf([object]).some(isOpen)),
  ];
  const everyContainer = containersOf(Object.values(rendered).flat());
  const namesOf = (containers) => containers.map(({ name }) => name);
  const claims = [
    ...monitoringClaims([...rendered[STACK], ...rendered.loki, ...rendered.alloy], profile),
    ...alertClaims(rendered[STACK], profile),
    ...certManagerClaims(rendered[STACK], rendered['cert-manager']),
    ...(traefik ? traefikClaims(traefik, profile) : []),
    // Auto-install skips a component only if it finds the Deployment of this name.
    ...Object.entries({ 'metrics-server': 'metrics-server', vpa: 'vpa-recommender', 'cert-manager': 'cert-manager' })
      .filter(([release]) => rendered[release])
      .map(([release, name]) => [`Deployment ${name}`, !!find(rendered[release], 'Deployment', name), true]),
    ['what is exposed outside the cluster', exposed.map(({ kind, metadata }) => `${kind} ${metadata.name}`), []],
    ['containers with no request', namesOf(everyContainer.filter(({ resources }) => !resources?.requests?.memory)), []],
    ['containers that always pull', namesOf(everyContainer.filter((each) => each.imagePullPolicy === 'Always')), []],
  ];
  return claims
    .filter(([, actual, claimed]) => !isDeepStrictEqual(actual, claimed))
    .map(([what, actual, claimed]) => `${what} is ${JSON.stringify(actual)}, not ${JSON.stringify(claimed)}`);
}
