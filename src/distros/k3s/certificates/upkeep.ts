// The steps that set up certificate renewal during an install, a join, an upgrade and a restore.

import { createHash } from 'node:crypto';
import { join } from 'node:path';
import { withTimeout } from '../../../engine/async.ts';
import { messageOf, SlipwayError, withEvidence } from '../../../engine/errors.ts';
import { log } from '../../../engine/log.ts';
import { doneIf, type Inspection, type Plan, type Step } from '../../../engine/plan.ts';
import { readText } from '../../../host/files.ts';
import { type Gauge, METRICS_DIRECTORY, writeMetrics } from '../../../host/metrics.ts';
import { isTimerOn, refreshTimersStep, removeTimerStep, type Timer, timerStep } from '../../../host/timer.ts';
import { Kube } from '../../../kube/client.ts';
import { NODES, named } from '../../../kube/objects.ts';
import type { Settings } from '../../../settings/table.ts';
import type { LocalCluster } from '../../distro.ts';
import { ownNode } from '../join/membership.ts';
import { type Role, serviceName } from '../layout.ts';
import { DAY_MS, firstToExpire, type K3sCertificate, readCertificates } from './dates.ts';

export const RENEWAL_TIMER = 'slipway-renew';
/** The date is stored on each Node in advance, because a node with expired certificates can no longer report it. */
export const EXPIRY_ANNOTATION = 'slipway/certificates-expire';
const METRICS = 'certificates';
const ANNOTATE_WITHIN_MS = 20_000;

export const wantsRenewal = ({ autoRenew }: Pick<Settings, 'autoRenew'>, isOurs: boolean): boolean =>
  autoRenew ?? isOurs;

/**
 * Each node runs at a minute derived from its name, and workers run after servers. A random delay is not used, because
 * it would also delay the run at boot, which a host that was off for months needs immediately.
 */
function renewalTimer(role: Role, nodeName = ''): Timer {
  const minute = createHash('sha256').update(nodeName).digest().readUInt16BE() % 60;
  return {
    name: RENEWAL_TIMER,
    description: "Renew k3s's certificates before they expire",
    calendar: `*-*-* ${role === 'server' ? '03' : '04'}:${String(minute).padStart(2, '0')}:00`,
    command: ['renew'],
    after: ['time-sync.target', `${serviceName(role)}.service`],
  };
}

/** Creates the timer, or removes it if it is disabled. The install continues on a host that cannot have the timer. */
export function renewalTimerStep({ settings, receipt }: LocalCluster, role: Role, isOurs: boolean): Plan {
  const isNoted = !!receipt.find('timer', RENEWAL_TIMER);
  if (!wantsRenewal(settings, isOurs))
    return [
      (isNoted || settings.autoRenew === false) &&
        removeTimerStep(RENEWAL_TIMER, "Turn off the renewal of k3s's certificates"),
      refreshTimersStep(receipt, RENEWAL_TIMER),
    ];
  const timer = renewalTimer(role, settings.nodeName);
  const step = timerStep(timer, `Add the timer ${RENEWAL_TIMER}, which restarts k3s to renew its certificates`);
  const lenient: Step = {
    ...step,
    kind: 'change',
    // Updating the timer's copy of Slipway must not make an upgrade take a backup.
    bookkeeping: isNoted,
    async inspect(context): Promise<Inspection> {
      try {
        // Enabling a timer that someone has disabled is a real change.
        lenient.bookkeeping = isNoted && (await isTimerOn(RENEWAL_TIMER, context.signal));
        return (await step.inspect?.(context)) ?? 'needed';
      } catch (error) {
        if (!(error instanceof SlipwayError) || context.signal.aborted) throw error;
        const text = `Nothing will renew k3s's certificates, which last a year. ${withEvidence(error)} ${error.fix}`;
        context.warn('certificates.timer', text);
        return { skip: 'this host cannot have that timer' };
      }
    },
  };
  return lenient;
}

/** Returns one gauge for each group, so that an expiry raises one alert and not ten. */
function gaugesOf(certificates: K3sCertificate[]): Gauge[] {
  return (['control-plane', 'node', 'authority'] as const).flatMap((certificate) => {
    const first = certificates.find(({ group }) => group === certificate);
    if (!first) return [];
    return {
      name: 'slipway_certificate_expiry_timestamp_seconds',
      help: "When the first of this group of k3s's certificates expires.",
      labels: { certificate },
      value: first.end.getTime() / 1000,
    };
  });
}

/** Reads the current values of the expiry gauges, in the order in which they were written. */
export async function recordedEnds(): Promise<Date[]> {
  const values = (await readText(join(METRICS_DIRECTORY, `${METRICS}.prom`)))?.match(/(?<=\} )\d+$/gm) ?? [];
  return values.map((seconds) => new Date(Number(seconds) * 1000));
}

/** Each start of k3s shifts a node's expiry dates slightly, which is not worth recording. */
const isNear = (one: number, other: number): boolean => Math.abs(one - other) < DAY_MS;

/** Tells Prometheus and the cluster when this node's certificates expire. */
function recordExpiryStep({ settings }: LocalCluster, role: Role): Step {
  const annotate = async (end: Date, signal: AbortSignal): Promise<void> => {
    const kube = await Kube.connect({ files: [join(settings.dataDir, 'agent/kubelet.kubeconfig')] });
    const patch = { metadata: { annotations: { [EXPIRY_ANNOTATION]: end.toISOString() } } };
    await kube.until(withTimeout(ANNOTATE_WITHIN_MS, signal)).patch(named(NODES, String(settings.nodeName)), patch);
  };
  const read = async (signal: AbortSignal): Promise<{ gauges: Gauge[]; unreported?: Date }> => {
    const [certificates, node] = await Promise.all([readCertificates(role, settings), ownNode(role, settings, signal)]);
    const end = firstToExpire(certificates)?.end;
    const isStale =
      end &&
      typeof node === 'object' &&
      !isNear(Date.parse(String(node.metadata.annotations?.[EXPIRY_ANNOTATION])), end.getTime());
    return { gauges: gaugesOf(certificates), unreported: isStale ? end : undefined };
  };
  return {
    id: 'certificates.record',
    title: "Record when k3s's certificates expire",
    kind: 'record',
    bookkeeping: true,
    async inspect({ signal }) {
      const { gauges, unreported } = await read(signal);
      const written = await recordedEnds();
      const isWritten = gauges.every(({ value }, index) => isNear(Number(written[index]), Number(value) * 1000));
      return doneIf(isWritten && !unreported);
    },
    async apply({ signal }) {
      const { gauges, unreported } = await read(signal);
      await writeMetrics(METRICS, gauges);
      // An admission policy may forbid the annotation. The only effect is less detail in `status` on other nodes.
      if (unreported) await annotate(unreported, signal).catch((error) => log(`annotating: ${messageOf(error)}`));
    },
  };
}

/** For a k3s that Slipway did not install, the expiry is recorded only with --auto-renew. */
export function expiryStep(site: LocalCluster, role: Role, isOurs: boolean): Step | false {
  return (isOurs || !!site.settings.autoRenew) && recordExpiryStep(site, role);
}
