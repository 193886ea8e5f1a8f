// Fires one alert, and reads Alertmanager's counters to check whether the webhook accepted it.

import { isDeepStrictEqual } from 'node:util';
import { pollUntil, withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { redact } from '../../engine/redact.ts';
import { parseJson } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import { type NotificationCounts, readCounts, type WiredAlerting } from './alertmanager.ts';
import { TEST_ALERT, TEST_RECEIVER } from './values.ts';
import { WEBHOOK_FORMATS, withoutWebhook } from './webhook.ts';

const ALERTS = '/api/v2/alerts';
/** Without this limit, the test would wait while Alertmanager retries an unreachable webhook until its deadline. */
const FAILED_REQUESTS = 3;
const ASK_EVERY_MS = 300;
const CLEANUP_TIMEOUT_MS = 3_000;
const LONGEST_EVIDENCE = 500;
const NEW_ADDRESS = 'To change the webhook URL, run `slipway install --alert-webhook-file FILE`.';

interface FiredAlert {
  startsAt: string;
  status: { silencedBy: string[]; inhibitedBy: string[] };
}

/** Returns when the webhook has responded with success, and throws in every other case. */
export async function deliverTestAlert(
  kube: Kube,
  alerting: WiredAlerting,
  { id, cluster }: { id: string; cluster: string },
  { signal, progress }: Activity,
): Promise<void> {
  const { pod, format } = alerting;
  const alert = {
    labels: { alertname: TEST_ALERT, severity: 'warning', cluster, test: id },
    annotations: {
      summary: 'This is a test alert from Slipway.',
      description: `Alerts from the cluster ${cluster} arrive here. This is a test, and nothing is wrong.`,
    },
  };
  const before = (await readCounts(pod))[TEST_RECEIVER];
  await pod.ask(ALERTS, { method: 'POST', body: [alert] });
  progress(`Waiting for Alertmanager to deliver it to ${WEBHOOK_FORMATS[format]}`);

  let fired: FiredAlert | undefined;
  let last: NotificationCounts | undefined;
  const outcome = async (): Promise<'delivered' | 'failed' | undefined> => {
    fired = parseJson<FiredAlert[]>(await pod.ask(ALERTS, { query: { filter: `test="${id}"` } }))?.[0];
    if (fired?.status.silencedBy[0] || fired?.status.inhibitedBy[0]) throw muted(fired);
    const now = (await readCounts(pod))[TEST_RECEIVER];
    // A request is counted before its failure is counted, so a reading is trusted only if the next one is the same.
    const isSettled = isDeepStrictEqual(now, last);
    last = now;
    const more = (count: keyof NotificationCounts): number => (now?.[count] ?? 0) - (before?.[count] ?? 0);
    if (!isSettled || more('begun') < 1) return undefined;
    if (more('delivered') > 0) return 'delivered';
    const hasGivenUp = more('abandoned') > 0 && more('failedRequests') > 0;
    return hasGivenUp || more('failedRequests') >= FAILED_REQUESTS ? 'failed' : undefined;
  };
  try {
    if ((await pollUntil(outcome, signal, ASK_EVERY_MS)) === 'failed') throw await failure(kube, alerting);
  } finally {
    // Resolves the alert, which would stay active for five minutes. Alertmanager's time is used, since clocks differ.
    const body = [{ ...alert, startsAt: fired?.startsAt, endsAt: fired?.startsAt }];
    await pod.ask(ALERTS, { method: 'POST', body, signal: withTimeout(CLEANUP_TIMEOUT_MS) }).catch(() => {});
  }
}

function muted({ status: { silencedBy } }: FiredAlert): SlipwayError {
  const cause = silencedBy[0] ? `the silence ${silencedBy[0]}` : 'an inhibit rule';
  return new SlipwayError('alert-muted', `Alertmanager did not send the test alert, since ${cause} mutes it.`, {
    fix: 'Real alerts may be muted too. In Alertmanager, remove the silence or rule or narrow its matchers, then run the same command.',
  });
}

/** Only Alertmanager's log has the cause. */
async function failure(kube: Kube, { pod, url, format }: WiredAlerting): Promise<SlipwayError> {
  const where = WEBHOOK_FORMATS[format];
  const query = { container: 'alertmanager', tailLines: '1000' };
  const log = await kube.text({ path: `${pod.path}/log`, query, noRetry: true }).catch(() => '');
  const cause = log
    .split('\n')
    .map((line) => line.includes(TEST_RECEIVER) && /\berr"?[=:]"((?:\\.|[^"\\])*)"/.exec(line)?.[1])
    .findLast(Boolean);
  if (!cause) {
    return new SlipwayError('alert-not-delivered', `Alertmanager could not deliver the test alert to ${where}.`, {
      fix: "Read Alertmanager's log for the cause.",
    });
  }
  const reported = withoutWebhook(parseJson<string>(`"${cause}"`) ?? cause, url).replace(/^.*? attempts: /s, '');
  // The text is redacted before it is truncated, since a truncated secret would no longer be recognised.
  const evidence = redact(reported).slice(0, LONGEST_EVIDENCE);
  if (/unexpected status code|error response from Slack/.test(cause)) {
    return new SlipwayError('webhook-refused', `The test alert reached ${where}, which rejected it.`, {
      evidence,
      fix: `Check that the URL is complete, is not redirected, and has not been revoked. ${NEW_ADDRESS}`,
    });
  }
  const check = /x509|certificate/.test(cause)
    ? "If a private CA signed the webhook's certificate, run `slipway install --ca-file FILE`."
    : 'Check that the webhook server is running, and that pods can resolve its name and connect to it.';
  return new SlipwayError('webhook-unreachable', `Alertmanager cannot reach ${where}.`, {
    evidence,
    fix: `${check} ${NEW_ADDRESS}`,
  });
}
