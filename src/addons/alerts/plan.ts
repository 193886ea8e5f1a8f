// The steps of an install that store the webhook, and see that Alertmanager runs with it.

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
  /** Around the release of monitoring. Alertmanager cannot start without a Secret that it mounts. */
  before?: Plan;
  after?: Plan;
}

/** `stack` is the user's values for monitoring, or why this run installs no monitoring. */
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
      ? 'Give --monitoring, or --unset alert-webhook-file.'
      : "The address was not stored. Give it again once Slipway's monitoring is on, with --monitoring.";
    const findings = [warn(CHECK, `The alert webhook has no effect, since ${stack}.`, fix)];
    return { findings, before: isKept && storeStep(cluster, settings, address), after: moved };
  }
  const obstacle = whyNotWired(stack);
  const findings = obstacle ? [warn(CHECK, `The alert webhook has no effect, since ${obstacle}.`, CHANGE_VALUES)] : [];
  if (/^(localhost|127\.[\d.]+|\[::1\])$/.test(URL.parse(address)?.hostname ?? '')) {
    const message = "The alert webhook's address is a loopback one, which in Alertmanager's pod means that pod itself.";
    findings.push(
      warn('alerts.loopback', message, "Use a Service's name, or an address of the host that pods can reach."),
    );
  }
  const verify = !obstacle && verifyStep(cluster, namespace, address);
  return { findings, before: storeStep(cluster, settings, address), after: [verify, moved] };
}

function storeStep(cluster: Cluster, settings: Settings, url: string): Step {
  const namespace = settings.monitoringNamespace;
  const look = async (kube: Kube) => {
    const stored = await readWebhook(kube, namespace);
    if (!stored && (await kube.read(webhookSecret(namespace)).then((live) => live && !isOurs(live)))) {
      throw new SlipwayError(
        'webhook-secret-taken',
        `Slipway did not make the Secret ${namespace}/${WEBHOOK_SECRET}.`,
        {
          fix: 'It was left alone. Rename or delete it, then run the same command.',
        },
      );
    }
    return { stored, ca: url.startsWith('https:') ? trustedCa(settings, stored?.ca) : undefined };
  };
  return {
    id: 'alerts.store',
    title: "Store the alert webhook's address in a Secret",
    async inspect({ signal }) {
      const { stored, ca } = await look(await cluster.kube(signal));
      return doneIf(stored?.url === url && stored.ca === ca);
    },
    async apply({ signal }) {
      const kube = await cluster.kube(signal);
      const { ca } = await look(kube);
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
    title: `Remove the alert webhook's address from ${namespace}`,
    inspect: async ({ signal }) => doneIf(!(await readWebhook(await cluster.kube(signal), namespace))),
    apply: async ({ signal }) => (await cluster.kube(signal)).remove(webhookSecret(namespace)),
  };
}

export async function alertSummary(kube: Kube, { alertWebhook, monitoringNamespace }: Settings): Promise<string[]> {
  if (!alertWebhook || alertWebhook === NO_WEBHOOK) return [];
  const found = await readAlerting(kube, monitoringNamespace);
  return found.state === 'wired'
    ? [`Alerts go to ${WEBHOOK_FORMATS[found.format]}. To prove that they arrive, run:\n  slipway alert test`]
    : [`Slipway sends no alerts, since ${found.reason}.`];
}
