// Reads the running Alertmanager: whether the webhook is configured, and what was sent to it.

import { withTimeout } from '../../engine/async.ts';
import { messageOf } from '../../engine/errors.ts';
import { type Finding, fail, pass, skip, turnedOff, warn } from '../../engine/findings.ts';
import { valueAt } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import { ApiError, type RequestSpec } from '../../kube/connection.ts';
import { findRelease, manifestOf, valuesOf } from '../../kube/helm/release.ts';
import { condition, isTrue, type KubeObject, PODS, type Pod } from '../../kube/objects.ts';
import { queryPrometheus } from '../monitoring/health.ts';
import { STACK } from '../monitoring/names.ts';
import { RECEIVER, TEST_RECEIVER, WEBHOOK_REVISION, whyNotWired } from './values.ts';
import { readWebhook, WEBHOOK_FORMATS, WEBHOOK_SECRET, type WebhookFormat } from './webhook.ts';

const PORT = 9093;
const ANSWER_WITHIN_MS = 10_000;
/** For this long after Alertmanager restarts, Prometheus may still return the counters from before the restart. */
const STALE_MINUTES = 5;
const WEEK_MINUTES = 7 * 24 * 60;

const NO_MONITORING = "Slipway's monitoring is not installed";
const SET_WEBHOOK = 'Run `slipway install --alert-webhook-file FILE`, with the webhook URL in that file.';
export const CHANGE_VALUES = `Change your values with --component-values ${STACK}=FILE, or pass --unset alert-webhook-file.`;

/** One Alertmanager pod, reached through the API server's proxy. A Service is not used, since counters are per pod. */
export interface AlertmanagerPod {
  /** The pod's path in the Kubernetes API. */
  path: string;
  ask(path: string, request?: Partial<RequestSpec>): Promise<string>;
}

export interface WiredAlerting {
  state: 'wired';
  pod: AlertmanagerPod;
  live: Pod;
  /** The objects of the Helm release. */
  objects: KubeObject[];
  url: string;
  format: WebhookFormat;
  /** The counters of each receiver, at the time when they were read. */
  counts: Record<string, NotificationCounts>;
}

/** `off` means that the user chose this state. `broken` means that something failed. */
type Alerting = WiredAlerting | { state: 'off' | 'broken'; reason: string; fix: string; hasWebhook: boolean };

export interface NotificationCounts {
  begun: number;
  abandoned: number;
  failedRequests: number;
  delivered: number;
}

export async function readCounts(pod: AlertmanagerPod): Promise<Record<string, NotificationCounts>> {
  const pattern = /^alertmanager_(notification\w+)_total\{.*receiver_name="([^"]*)".*\} (\S+)$/gm;
  const samples = [...(await pod.ask('/metrics')).matchAll(pattern)];
  const entries = [...Map.groupBy(samples, ([, , receiver]) => receiver)].map(([receiver, own]) => {
    const total = (metric: string): number =>
      own.reduce((sum, [, name, , value]) => sum + (name === metric ? Number(value) : 0), 0);
    const failedRequests = total('notification_requests_failed');
    const delivered = total('notification_requests') - failedRequests;
    return [
      receiver,
      { begun: total('notifications'), abandoned: total('notifications_failed'), failedRequests, delivered },
    ];
  });
  return Object.fromEntries(entries);
}

export async function readAlerting(kube: Kube, namespace: string): Promise<Alerting> {
  const [webhook, release] = await Promise.all([
    readWebhook(kube, namespace),
    findRelease(kube, { name: STACK, namespace }),
  ]);
  const hasWebhook = !!webhook;
  const off = (reason: string, fix: string): Alerting => ({ state: 'off', reason, fix, hasWebhook });
  const broken = (reason: string, fix = 'Run `slipway install`.'): Alerting => ({
    state: 'broken',
    reason,
    fix,
    hasWebhook,
  });
  if (!release?.scope) return off(NO_MONITORING, 'Run `slipway install --monitoring --alert-webhook-file FILE`.');
  const values = valuesOf(release);
  if (!webhook) {
    const wasWired = valueAt(
      values,
      'alertmanager',
      'alertmanagerSpec',
      'podMetadata',
      'annotations',
      WEBHOOK_REVISION,
    );
    return wasWired
      ? broken(`the Secret ${namespace}/${WEBHOOK_SECRET} is missing`, SET_WEBHOOK)
      : off('no webhook is set', SET_WEBHOOK);
  }
  const obstacle = whyNotWired(values);
  if (obstacle) return off(obstacle, CHANGE_VALUES);

  const objects = manifestOf(release);
  const server = objects.find(({ kind }) => kind === 'Alertmanager');
  const name = `alertmanager-${server?.metadata.name}-0`;
  const live = server && (await kube.get(PODS, name, server.metadata.namespace));
  if (!live || live.metadata.annotations?.[WEBHOOK_REVISION] !== webhook.revision) {
    const reconciled = condition(server && (await kube.read(server)), 'Reconciled');
    return reconciled?.status === 'False'
      ? broken(`the operator rejects Alertmanager's configuration: ${reconciled.message}`, CHANGE_VALUES)
      : broken('Alertmanager is not running with the current webhook');
  }
  if (!isTrue(live, 'Ready') || live.metadata.deletionTimestamp) return broken(`the pod ${name} is not ready`);

  const path = `/api/v1/namespaces/${live.metadata.namespace}/pods/${name}`;
  const prefix = String(valueAt(server, 'spec', 'routePrefix') ?? '').replace(/\/$/, '');
  const ask: AlertmanagerPod['ask'] = (rest, request) =>
    kube.text({
      path: `${path}:${PORT}/proxy${prefix}${rest}`,
      noRetry: true,
      signal: withTimeout(ANSWER_WITHIN_MS, kube.signal),
      ...request,
    });
  const pod = { path, ask };
  try {
    const counts = await readCounts(pod);
    if (!counts[TEST_RECEIVER]) return broken('Alertmanager has not loaded the configuration with the webhook');
    return { state: 'wired', pod, live, objects, url: webhook.url, format: webhook.format, counts };
  } catch (error) {
    kube.signal?.throwIfAborted();
    return broken(`Alertmanager does not respond: ${error instanceof ApiError ? error.detail : messageOf(error)}`);
  }
}

export async function alertFindings(kube: Kube, namespace: string): Promise<Finding[]> {
  const id = 'alerts';
  const found = await readAlerting(kube, namespace);
  if (found.state !== 'wired') {
    const message = `Slipway sends no alerts, since ${found.reason}.`;
    if (found.state === 'broken') return [fail(id, message, found.fix)];
    if (found.hasWebhook) return [warn(id, message, found.fix)];
    return [(found.reason === NO_MONITORING ? turnedOff : skip)(id, message)];
  }
  const where = WEBHOOK_FORMATS[found.format];
  const own = [RECEIVER, TEST_RECEIVER].flatMap((receiver) => found.counts[receiver] ?? []);
  const [failed, delivered] = (['failedRequests', 'delivered'] as const).map((count) =>
    own.reduce((sum, each) => sum + each[count], 0),
  ) as [number, number];
  const fix = 'Run `slipway alert test` to see the cause.';
  if (failed > 0 && delivered === 0)
    return [warn(id, `Every alert that Alertmanager sent to ${where} has failed.`, fix)];
  if (failed > 0 && failed > ((await failedAtLastDelivery(kube, found, delivered)) ?? failed))
    return [warn(id, `Every alert that Alertmanager sent to ${where} since its last delivery has failed.`, fix)];
  const past = failed > 0 ? ` ${failed} of its ${failed + delivered} requests have failed.` : '';
  return [
    pass(
      id,
      `Alertmanager is set to send alerts to ${where}.${past} \`slipway alert test\` shows whether they arrive.`,
    ),
  ];
}

/**
 * Alertmanager's counters do not show the order of failures and deliveries. Prometheus's samples do, if there are any.
 */
async function failedAtLastDelivery(
  kube: Kube,
  { live: { metadata, status }, objects }: WiredAlerting,
  delivered: number,
): Promise<number | undefined> {
  const started = status?.containerStatuses?.find(({ name }) => name === 'alertmanager')?.state?.running?.startedAt;
  const minutes = Math.min(
    Math.floor((Date.now() - Date.parse(String(started))) / 60_000) - STALE_MINUTES,
    WEEK_MINUTES,
  );
  if (!(minutes > 0)) return undefined;
  const labels = `namespace="${metadata.namespace}",pod="${metadata.name}",receiver_name=~"${RECEIVER}|${TEST_RECEIVER}"`;
  const [all, failed] = ['requests', 'requests_failed'].map(
    (name) => `sum(alertmanager_notification_${name}_total{${labels}})`,
  );
  const query = `min_over_time((${failed} and ${all} - ${failed} == ${delivered})[${minutes}m:1m])`;
  const [sample] = (await queryPrometheus(kube, objects, query).catch(() => void kube.signal?.throwIfAborted())) ?? [];
  return sample && Number(sample.value[1]);
}
