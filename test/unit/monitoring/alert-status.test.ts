import { expect, test, vi } from 'vitest';
import { alertFindings } from '../../../src/addons/alerts/alertmanager.ts';

const STACK = 'kube-prometheus-stack';

vi.mock('../../../src/addons/alerts/webhook.ts', async (original) => ({
  ...(await original()),
  readWebhook: async () => ({ format: 'slack', revision: '1' }),
}));
vi.mock('../../../src/kube/helm/release.ts', async (original) => ({
  ...(await original()),
  findRelease: async () => ({ scope: 'app' }),
  valuesOf: () => ({}),
  manifestOf: () => [
    { kind: 'Alertmanager', metadata: { name: `${STACK}-alertmanager`, namespace: 'watch' } },
    { kind: 'Service', metadata: { name: `${STACK}-prometheus`, namespace: 'watch' } },
  ],
}));

test.for([
  ['nothing was sent', 0, 0, undefined, 'pass', 'alert test'],
  ['nothing was ever accepted', 0, 3, undefined, 'warn', 'Every alert'],
  ['the webhook was revoked after a delivery', 1, 3, [1], 'warn', 'since its last delivery'],
  ['a delivery followed the failures', 1, 3, [3], 'pass', '3 of its 4 requests'],
  ['Prometheus has not seen the last delivery yet', 1, 3, [], 'pass', '3 of its 4 requests'],
  ['Prometheus does not answer', 1, 3, undefined, 'pass', '3 of its 4 requests'],
])('status, when %s', async ([, delivered, failed, failedAtDelivery, level, words]) => {
  const counter = (name: string, value: number) =>
    `alertmanager_notification_${name}_total{receiver_name="slipway-webhook-test"} ${value}\n`;
  const state = { running: { startedAt: new Date(Date.now() - 3_600_000).toISOString() } };
  const kube = {
    get: async (_kind, name: string, namespace: string) => ({
      metadata: { name, namespace, annotations: { 'slipway/webhook-revision': '1' } },
      status: { conditions: [{ type: 'Ready', status: 'True' }], containerStatuses: [{ name: 'alertmanager', state }] },
    }),
    text: async () => counter('requests', delivered + failed) + counter('requests_failed', failed),
    request: async () =>
      failedAtDelivery
        ? { data: { result: failedAtDelivery.map((count) => ({ metric: {}, value: [0, `${count}`] })) } }
        : Promise.reject(new Error('No answer')),
  };
  expect(await alertFindings(kube, 'watch')).toMatchObject([{ level, message: expect.stringContaining(words) }]);
});
