// Restarts k3s to renew its certificates, and verifies that they were renewed.

import { stat } from 'node:fs/promises';
import { pollUntil, withTimeout } from '../../../engine/async.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf, type Plan, type Step } from '../../../engine/plan.ts';
import type { Receipt } from '../../../engine/receipt.ts';
import { describeEnd } from '../../../kube/expiry.ts';
import { isTrue } from '../../../kube/objects.ts';
import type { LocalCluster } from '../../distro.ts';
import { watched } from '../../readiness.ts';
import { askAsKubelet, kubeletCertificate, ownNode } from '../join/membership.ts';
import { jsonOf } from '../join/reach.ts';
import type { Role } from '../layout.ts';
import { restartOf } from '../restart-reason.ts';
import { logCommand, serviceState } from '../service.ts';
import { restartRunningK3s, serverWatch, startTimeoutMs } from '../start.ts';
import { dueAmong, firstToExpire, type K3sCertificate, readCertificates } from './dates.ts';

export const K3S_RESTARTED = 'certificates.restart';
const LAST_RENEWAL = { kind: 'certificate-renewal', id: 'k3s', scope: 'cluster' } as const;
const SETTLES_WITHIN_MS = 60_000;

/** A server is active before it has replaced its node certificates, so a run at boot would wrongly find them due. */
export async function awaitNodeCertificates(site: LocalCluster, role: Role, signal: AbortSignal): Promise<void> {
  const { active, startedAt = 0 } = await serviceState(role, signal);
  if (!active || Date.now() - startedAt > 10 * SETTLES_WITHIN_MS) return;
  const isNew = async (): Promise<boolean> => (await stat(kubeletCertificate(site.settings))).mtimeMs >= startedAt;
  await pollUntil(isNew, withTimeout(SETTLES_WITHIN_MS, signal), 1_000).catch(() => signal.throwIfAborted());
}

/**
 * k3s can be configured to issue such short-lived certificates that they are always due. So a certificate from the last
 * restart is not renewed again until half of its remaining lifetime has passed.
 */
export function isTooSoon(receipt: Receipt, { end }: K3sCertificate): boolean {
  const { at, until } = receipt.find(LAST_RENEWAL.kind, LAST_RENEWAL.id)?.details ?? {};
  return until === end.getTime() && Date.now() < (Number(at) + until) / 2;
}

export function restartSteps({ settings, receipt }: LocalCluster, role: Role, due: K3sCertificate[]): Plan {
  const { nodeName, kubernetesVersion } = settings;
  const timeoutMs = startTimeoutMs(settings);
  const restart: Step = {
    id: K3S_RESTARTED,
    title: 'Restart k3s to renew its certificates',
    restarts: restartOf(role),
    timeoutMs,
    // k3s may have been restarted or stopped while this run waited for its turn.
    inspect: async ({ signal }) =>
      (await serviceState(role, signal)).active
        ? doneIf(dueAmong(await readCertificates(role, settings), kubernetesVersion).length === 0)
        : { skip: 'k3s is not running' },
    apply: (context) => restartRunningK3s(role, context),
  };

  /** The Node shows Ready throughout a restart, so only the kubelet's Lease proves that the new kubelet works. */
  const isBack = async (signal: AbortSignal): Promise<boolean> => {
    const path = `/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/${nodeName}`;
    const [{ startedAt = 0 }, lease, node] = await Promise.all([
      serviceState(role, signal),
      askAsKubelet(role, settings, path, signal),
      ownNode(role, settings, signal),
    ]);
    const heardAt = Date.parse(String(jsonOf<{ spec: { renewTime?: string } }>(lease)?.spec.renewTime));
    // The start time is rounded down to a whole second.
    return heardAt > startedAt + 1_000 && typeof node === 'object' && isTrue(node, 'Ready');
  };
  const awaitNode = watched(role === 'server' ? serverWatch : undefined, async ({ signal, progress }) => {
    progress('The kubelet has not reported its status');
    await pollUntil(() => isBack(signal), signal, 500);
  });
  const verify: Step = {
    id: 'certificates.verify',
    title: `Check that ${nodeName} is Ready, with new certificates`,
    bookkeeping: true,
    timeoutMs,
    async apply(context) {
      await awaitNode(context);
      const now = await readCertificates(role, settings);
      await receipt.record({
        ...LAST_RENEWAL,
        details: { at: Date.now(), until: Number(firstToExpire(now)?.end ?? 0) },
      });
      const left = now.filter(({ path, end }) => due.some((old) => old.path === path && end <= old.end));
      if (left.length === 0) return;
      throw new SlipwayError('renewal-failed', 'k3s was restarted, but it did not renew all of its certificates.', {
        evidence: left.map(({ path, end }) => `${path} ${describeEnd(end)}`).join('\n'),
        fix: `See \`${logCommand(role)}\`. To replace them all, stop k3s, run \`sudo k3s certificate rotate\`, and start it.`,
      });
    },
  };
  return [restart, verify];
}
