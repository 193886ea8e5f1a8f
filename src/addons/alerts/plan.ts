// The install steps that store the webhook URL and check that Alertmanager uses it.

import { trustedCa } from '../../agent/spec.ts';
import { pollUntil } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { type Finding, warn } from '../../engine/findings.ts';
import { doneIf, type Plan, type Step } from '../../engine/plan.ts';
import type { Values } from '../../engine/values.ts';
import { ensureNamespace } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { RELEASE_TIMEOUT_MS } from '../../kube/helm/install.ts';
import { isOurs } from '../../kube/objects.ts';
import type { Overrides } from '../../settings/resolve.ts';
import { NO_WEBHOOK } from '../../settings/table/alerts.ts';
import type { Settings } from '../../settings/table.ts';
import { MONITORING } from '../monitoring/prometheus.ts';
import { CHANGE_VALUES, readAlerting } from './alertmanager.ts';
import { whyNotWired } from './values.ts';
import { formatOf, readWebhook, storeWebhook, WEBHOOK_FORMATS, WEBHOOK_SECRET, webhookSecret } from './webhook.ts';

const ASK_EVERY_MS = 500;
const CHECK = 'alerts.webhook';

interface AlertPlan {
  findings: Finding[];
  /**
   * These run before and after the monitoring release. Alertmanager cannot start until the Secret that it mounts
   * exists.
   */
  before?: Plan;
  after?: Plan;
}

/** `stack` is the user's values for monitoring, or the reason why this run does not install monitoring. */
export function planAlerts(
  cluster: Cluster,
  settings: Settings,
  previous: Overrides,
  stack: Values | string,
): AlertPlan {
  const { alertWebhook: address, monitoringNamespace: namespace } = settings;
  const former = previous.monitoringNamespace ?? namespace;
  if (!address) return { findings: [] };
  if (address === NO_WEBHOOK) return { findings: [], after: removeStep(cluster, former) };

  const moved = former !== namespace && !!previous.alertWebhook && removeStep(cluster, former);
  if (typeof stack === 'string') {
    const isKept = !!previous.alertWebhook;
    const fix = isKept
      ? 'Pass --monitoring, or --unset alert-webhook-file.'
      : 'The webhook URL was not stored. Pass it again together with --monitoring.';
    const findings = [warn(CHECK, `The alert webhook has no effect, since ${stack}.`, fix)];
    return { findings, before: isKept && storeStep(cluster, settings, address), after: moved };
  }
  const obstacle = whyNotWired(stack);
  const findings = obstacle ? [warn(CHECK, `The alert webhook has no effect, since ${obstacle}.`, CHANGE_VALUES)] : [];
  if (/^(localhost|127\.[\d.]+|\[::1\])$/.test(URL.parse(address)?.hostname ?? '')) {
    const message = 'The alert webhook URL has a loopback address, so Alertmanager would send alerts to its own pod.';
    findings.push(
      warn('alerts.loopback', message, "Use a Service's name, or an address of the host that pods can reach."),
    );
  }
  const verify = !obstacle && verifyStep(cluster, namespace, address);
  return { findings, before: storeStep(cluster, settings, address), after: [verify, moved] };
}

function storeStep(cluster: Cluster, settings: Settings, url: string): Step {
  const namespace = settings.monitoringNamespace;
  const readState = async (kube: Kube) => {
    const stored = await readWebhook(kube, namespace);
    if (!stored && (await kube.read(webhookSecret(namespace)).then((live) => live && !isOurs(live)))) {
      throw new SlipwayError(
        'webhook-secret-taken',
        `Slipway did not create the Secret ${namespace}/${WEBHOOK_SECRET}.`,
        {
          fix: 'The Secret was not changed. Rename or delete it, then run the same command.',
        },
      );
    }
    return { stored, ca: url.startsWith('https:') ? trustedCa(settings, stored?.ca) : undefined };
  };
  return {
    id: 'alerts.store',
    title: 'Store the alert webhook URL in a Secret',
    async inspect({ signal }) {
      const { stored, ca } = await readState(await cluster.kube(signal));
      return doneIf(stored?.url === url && stored.ca === ca);
    },
    async apply({ signal }) {
      const kube = await cluster.kube(signal);
      const { ca } = await readState(kube);
      await ensureNamespace(kube, namespace, MONITORING.namespaceLabels);
      await storeWebhook(kube, namespace, url, ca);
    },
  };
}

function verifyStep(cluster: Cluster, namespace: string, address: string): Step {
  return {
    id: 'alerts.verify',
    title: `Check that Alertmanager is set to send alerts to ${WEBHOOK_FORMATS[formatOf(address)]}`,
    bookkeeping: true,
    timeoutMs: RELEASE_TIMEOUT_MS,
    async inspect({ signal }) {
      const found = await readAlerting(await cluster.kube(signal), namespace);
      return found.state === 'off' ? { skip: found.reason } : doneIf(found.state === 'wired');
    },
    async apply({ signal, progress }) {
      const kube = await cluster.kube(signal);
      const isWired = async (): Promise<boolean> => {
        const found = await readAlerting(kube, namespace);
        if (found.state !== 'wired') progress(`Waiting, since ${found.reason}`);
        return found.state === 'wired';
      };
      await pollUntil(isWired, signal, ASK_EVERY_MS);
    },
  };
}

function removeStep(cluster: Cluster, namespace: string): Step {
  return {
    id: 'alerts.remove',
    title: `Remove the alert webhook URL from ${namespace}`,
    inspect: async ({ signal }) => doneIf(!(await readWebhook(await cluster.kube(signal), namespace))),
    apply: async ({ signal }) => (await cluster.kube(signal)).remove(webhookSecret(namespace)),
  };
}

export async function alertSummary(kube: Kube, { alertWebhook, monitoringNamespace }: Settings): Promise<string[]> {
  if (!alertWebhook || alertWebhook === NO_WEBHOOK) return [];
  const found = await readAlerting(kube, monitoringNamespace);
  return found.state === 'wired'
    ? [`Alerts are sent to ${WEBHOOK_FORMATS[found.format]}. To check that they arrive, run:\n  slipway alert test`]
    : [`Slipway sends no alerts, since ${found.reason}.`];
}
