import { withoutWebhook } from '../addons/alerts/webhook.ts';
import { agentSettingsInForce, PREVIOUS, REPLACED, readAgent } from '../agent/live.ts';
import { secret } from '../engine/redact.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import { listReleases, recordOf } from '../kube/helm/release.ts';
import * as resources from '../kube/objects.ts';
import { decodeSecret, type KubeObject } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';
import type { Collector } from './collector.ts';

const LOG_QUERY = { tailLines: '1000', limitBytes: '1000000', timestamps: 'true' };
const MOST_LOGS = 200;
const MOST_EVENTS = 2_000;

/** Collects the state of the cluster. It never collects logs, variables or arguments of the user's own workloads. */
export async function reportCluster(
  report: Collector,
  kube: Kube,
  settings: Settings,
): Promise<resources.Node[] | undefined> {
  const namespaces = [
    ...new Set([settings.namespace, settings.monitoringNamespace, 'kube-system', 'traefik', 'cert-manager']),
  ];
  const list = <T extends KubeObject>(
    name: string,
    resource: Parameters<typeof kube.list<T>>[0],
    shown: (object: T) => object,
  ) => report.add(`cluster/${name}.json`, async (signal) => (await kube.until(signal).list(resource)).map(shown));
  const withSpec = (object: KubeObject): object => ({ ...outline(object), spec: object.spec });

  const [nodes, pods, secretsKnown] = await Promise.all([
    report.attempt('cluster/nodes.json', (signal) => kube.until(signal).list(resources.NODES)),
    report.attempt('cluster/pods.json', (signal) => kube.until(signal).list(resources.PODS)),
    report.attempt('logs', (signal) => markSecrets(kube.until(signal), namespaces, settings.namespace)),
    report.add('cluster/events.log', async (signal) => eventLines(kube.until(signal))),
    report.add('cluster/helm-releases.json', async (signal) => releases(kube.until(signal))),
    list('deployments', resources.DEPLOYMENTS, outline),
    list('statefulsets', resources.STATEFUL_SETS, outline),
    list('daemonsets', resources.DAEMON_SETS, outline),
    list('services', resources.SERVICES, withSpec),
    list('claims', resources.CLAIMS, withSpec),
    list('volumes', resources.VOLUMES, outline),
  ]);
  await report.add('cluster/nodes.json', async () => nodes?.map(withSpec));
  // A log may contain any secret of its pod, so it is included only if those secrets are known and can be redacted.
  const mayBeQuoted = ({ metadata }: resources.Pod): boolean =>
    !!secretsKnown && namespaces.includes(metadata.namespace ?? '');
  await report.add('cluster/pods.json', async () =>
    pods?.map((pod) => ({
      ...(mayBeQuoted(pod) ? outline(pod) : withoutLastMessages(outline(pod))),
      node: pod.spec?.nodeName,
    })),
  );
  await reportLogs(report, kube, (pods ?? []).filter(mayBeQuoted), namespaces, settings);
  return nodes;
}

/** Annotations are omitted, because kubectl and k3s copy whole objects and command lines into them. */
function outline({
  metadata: { namespace, name, labels, creationTimestamp, deletionTimestamp },
  status,
}: KubeObject): object {
  return { namespace, name, labels, creationTimestamp, deletionTimestamp, status };
}

async function markSecrets(kube: Kube, namespaces: string[], agents: string): Promise<true> {
  agentSettingsInForce(await readAgent(kube, agents));
  agentSettingsInForce((await REPLACED.read(kube, agents)) ?? {});
  secret((await PREVIOUS.read(kube, agents))?.token ?? '');
  for (const namespace of namespaces) {
    for (const stored of await kube.list(resources.SECRETS, { namespace, fields: 'type!=helm.sh/release.v1' }))
      markValues(stored);
  }
  return true;
}

async function eventLines(kube: Kube): Promise<string> {
  const lines = (await kube.list(resources.EVENTS)).map(
    ({ lastTimestamp, metadata, type, reason, involvedObject, count, message }) => {
      const about = `${involvedObject.kind} ${metadata.namespace}/${involvedObject.name}`;
      return `${lastTimestamp ?? metadata.creationTimestamp} ${type} ${reason} ${about} (x${count ?? 1}): ${message}\n`;
    },
  );
  return lines.sort().slice(-MOST_EVENTS).join('');
}

/** The values and manifests of the releases are omitted, because they contain passwords. */
async function releases(kube: Kube): Promise<object[]> {
  return (await listReleases(kube)).map((release) => {
    const { namespace, name, revision, status, scope } = release;
    const chart = recordOf(release).chart.metadata;
    return { namespace, name, revision, status, chart: chart.name, version: chart.version, bySlipway: !!scope };
  });
}

async function reportLogs(
  report: Collector,
  kube: Kube,
  pods: resources.Pod[],
  order: string[],
  { alertWebhook }: Settings,
): Promise<void> {
  const rank = ({ metadata }: resources.Pod): number => order.indexOf(metadata.namespace ?? '');
  const logs = pods
    .toSorted((a, b) => rank(a) - rank(b))
    .flatMap(({ metadata, status }) =>
      [...(status?.initContainerStatuses ?? []), ...(status?.containerStatuses ?? [])].flatMap(
        ({ name, state, lastState }) => [
          ...(state?.waiting ? [] : [{ metadata, container: name, previous: false }]),
          ...(lastState?.terminated ? [{ metadata, container: name, previous: true }] : []),
        ],
      ),
    );
  if (logs.length > MOST_LOGS)
    report.missing.logs = `Only the first ${MOST_LOGS} of ${logs.length} logs were collected.`;
  await mapConcurrent(logs.slice(0, MOST_LOGS), ({ metadata: { namespace, name }, container, previous }) =>
    report.add(`logs/${namespace}/${name}/${container}${previous ? '.previous' : ''}.log`, (signal) =>
      kube
        .text({
          path: `/api/v1/namespaces/${namespace}/pods/${name}/log`,
          query: { ...LOG_QUERY, container, previous: String(previous) },
          signal,
          noRetry: true,
        })
        .then((log) => (container === 'alertmanager' ? withoutWebhook(log, alertWebhook) : log)),
    ),
  );
}

/** Secret keys whose values are names and addresses. They are not redacted, because the report needs them. */
const PLAIN_KEY =
  /^(PIPEOPS_(API_URL|CLUSTER_NAME)|ENABLE_INGRESS_SYNC|namespace|description|expiration|token-id|auth-extra-groups|usage-.*|.*user(name)?)$/;
/** The keys in Helm values that are redacted. Most other Helm values are ordinary words. */
const CREDENTIAL_KEY = /(password|token|secret|(secret|access|api|private)_?key)$/i;

/**
 * Marks a Secret's values for the redactor. Slipway's own Secrets contain many values in one JSON document, and a log
 * may print each of them separately.
 */
export function markValues(stored: resources.Secret): void {
  for (const [key, value] of Object.entries(decodeSecret(stored))) {
    if (!PLAIN_KEY.test(key)) secret(value.trim());
    if (!stored.metadata.name.startsWith('slipway-') || !key.endsWith('.json')) continue;
    const { inputs = {}, values } = JSON.parse(value);
    markTexts(Object.values(inputs), true);
    markTexts(values, false);
  }
}

function markTexts(value: unknown, isSecret: boolean): void {
  if (typeof value === 'string' && isSecret) secret(value.trim());
  if (typeof value !== 'object' || !value) return;
  for (const [key, inner] of Object.entries(value))
    markTexts(inner, Array.isArray(value) ? isSecret : CREDENTIAL_KEY.test(key));
}

/** Removes the termination messages, because a container can write anything there, including the end of its log. */
export function withoutLastMessages(pod: object): object {
  return JSON.parse(
    JSON.stringify(pod, (key, value) => (key === 'terminated' ? { ...value, message: undefined } : value)),
  );
}
