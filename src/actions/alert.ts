import { randomBytes } from 'node:crypto';
import { readAlerting, type WiredAlerting } from '../addons/alerts/alertmanager.ts';
import { deliverTestAlert } from '../addons/alerts/delivery.ts';
import { TEST_ALERT } from '../addons/alerts/values.ts';
import { WEBHOOK_FORMATS } from '../addons/alerts/webhook.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Kube } from '../kube/client.ts';
import { findTarget } from '../target/open.ts';
import { describeTarget, needsServer, requireRunning } from '../target/target.ts';
import type { Action } from './action.ts';

const READ_WITHIN_MS = 30_000;
const DELIVERY_WITHIN_MS = 90_000;

/** Takes no lock and no Lease, because it makes no lasting change. */
export async function test(caller: Caller): Promise<Action> {
  const target = await findTarget(withoutLocks(caller));
  const { cluster, settings, local, receipt } = target;
  if (local && receipt.cluster.role === 'worker') throw needsServer('alert test');
  if (local) requireRunning(local);
  const wired = async (kube: Kube): Promise<WiredAlerting> => {
    const found = await readAlerting(kube, settings.monitoringNamespace);
    if (found.state === 'wired') return found;
    const message = `No alert can be sent, since ${found.reason}.`;
    throw found.state === 'off'
      ? new SlipwayError('alerts-off', message, { fix: found.fix })
      : new SlipwayError('alertmanager-not-ready', message, { fix: found.fix });
  };
  const { format } = await cluster.readWithin(READ_WITHIN_MS, caller.signal, wired);
  const [id, where] = [randomBytes(4).toString('hex'), WEBHOOK_FORMATS[format]];
  const alert = { name: TEST_ALERT, id, format };
  return {
    target: describeTarget(target),
    settings,
    json: { alert, delivered: false },
    plan: {
      id: 'alert.test',
      title: `Send a test alert through Alertmanager to ${where}`,
      bookkeeping: true,
      timeoutMs: DELIVERY_WITHIN_MS,
      async apply(context) {
        const kube = await cluster.kube(context.signal);
        await deliverTestAlert(kube, await wired(kube), { id, cluster: settings.clusterName }, context);
      },
    },
    report: async () => ({
      json: { delivered: true },
      text: [`The test alert was delivered, and ${where} accepted it. Look there for ${TEST_ALERT} ${id}.`],
    }),
  };
}
