// Findings for `status` and the checks about this host's k3s certificates, and those that other nodes have reported.

import { type Finding, fail, pass, warn } from '../../../engine/findings.ts';
import { hasSystemd, isTimerOn } from '../../../host/timer.ts';
import { describeEnd } from '../../../kube/expiry.ts';
import { isTrue, type Node } from '../../../kube/objects.ts';
import type { LocalCluster } from '../../distro.ts';
import type { Role } from '../layout.ts';
import { isOurK3s } from '../ownership.ts';
import { serviceState } from '../service.ts';
import {
  DAY_MS,
  daysLeft,
  firstToExpire,
  type K3sCertificate,
  readCertificates,
  renewalDays,
  WARN_DAYS,
} from './dates.ts';
import { hasPermanentToken, type RenewalObstacle, unappliedChange } from './obstacles.ts';
import { EXPIRY_ANNOTATION, RENEWAL_TIMER, recordedEnds, wantsRenewal } from './upkeep.ts';

export const CERTIFICATE_FINDING = 'certificates';
/** A new CA has to be planned, since every node and every kubeconfig has a copy of the old one. */
const AUTHORITY_WARN_DAYS = 365;
const RENEW = 'Run `slipway renew`, which restarts k3s. Its pods keep running.';
const rejoin = (where: string): string =>
  `Run \`slipway cluster-info\` on a server, and run its join command ${where}. The node keeps its name and its volumes.`;

export interface CertificateState {
  role: Role;
  version?: string;
  certificates: K3sCertificate[];
  isRunning: boolean;
  /** `missing` means that the timer should be enabled but is not. */
  timer: 'on' | 'off' | 'missing';
  /** The worker has no token with which it could get new certificates at a restart. */
  needsToken: boolean;
  obstacle?: RenewalObstacle;
  /** The expiry dates in the Prometheus gauges. */
  recorded?: Date[];
}

export async function certificateFindings(site: LocalCluster, role: Role, signal: AbortSignal): Promise<Finding[]> {
  const { settings } = site;
  const [certificates, { active }, isOurs, isOn] = await Promise.all([
    readCertificates(role, settings),
    serviceState(role, signal),
    isOurK3s(site),
    hasSystemd().then((has) => (has ? isTimerOn(RENEWAL_TIMER, signal) : undefined)),
  ]);
  const first = firstToExpire(certificates);
  const isNear = !!first && daysLeft(first.end) <= WARN_DAYS;
  return judgeCertificates({
    role,
    version: settings.kubernetesVersion,
    certificates,
    isRunning: active,
    recorded: await recordedEnds(),
    timer: isOn ? 'on' : isOn === false && wantsRenewal(settings, isOurs) ? 'missing' : 'off',
    needsToken: isNear && role === 'worker' && !(await hasPermanentToken()),
    obstacle: isNear && active ? await unappliedChange(site, role, signal) : undefined,
  });
}

export function judgeCertificates(state: CertificateState): Finding[] {
  const { role, certificates, timer } = state;
  const first = firstToExpire(certificates);
  const findings = first ? [renewableFinding(first, state)] : [];
  if (first && timer === 'missing') {
    const again = role === 'worker' ? 'slipway join-worker' : 'slipway install';
    const message = `The timer ${RENEWAL_TIMER} is not running, so nothing renews k3s's certificates.`;
    findings.push(
      warn('certificates.timer', message, `Run \`${again}\`. To disable automatic renewal, add --no-auto-renew.`),
    );
  }
  const isEarly = (end: Date): boolean =>
    daysLeft(end) <= WARN_DAYS && certificates.every((each) => each.end.getTime() > end.getTime() + DAY_MS);
  if (first && timer !== 'on' && state.recorded?.some(isEarly)) {
    const message = 'k3s has renewed its certificates, but the dates that alerts use are the old ones.';
    findings.push(warn('certificates.record', message, 'Run `slipway renew`, which records the new dates.'));
  }
  const authority = certificates.find(({ group }) => group === 'authority');
  if (authority && daysLeft(authority.end) <= AUTHORITY_WARN_DAYS) {
    const message = `The cluster's CA ${authority.path} ${describeEnd(authority.end)}, and no restart renews it.`;
    const fix = "Replace it with `k3s certificate rotate-ca`, as k3s's documentation describes.";
    findings.push((daysLeft(authority.end) > 0 ? warn : fail)('certificates.authority', message, fix));
  }
  return findings;
}

function renewableFinding(first: K3sCertificate, state: CertificateState): Finding {
  const { role, version, isRunning, timer, needsToken, obstacle } = state;
  const id = CERTIFICATE_FINDING;
  const days = daysLeft(first.end);
  if (days > WARN_DAYS) {
    const how = timer === 'on' ? `The timer ${RENEWAL_TIMER} renews them` : '`slipway renew` renews them';
    const ahead = `in their last ${renewalDays(first, version)} days`;
    return pass(id, `k3s's certificates are valid until ${first.end.toISOString().slice(0, 10)}. ${how} ${ahead}.`);
  }
  const what = `${first.path} ${describeEnd(first.end)}.`;
  const fix = obstacle?.fix ?? (isRunning ? RENEW : 'Run `slipway start`: k3s renews them as it starts.');
  const waits = obstacle ? ` The renewal is postponed: ${obstacle.reason}` : '';
  if (days <= 0)
    return fail(id, `This ${role}'s certificates have expired: ${what}${waits}`, needsToken ? rejoin('here') : fix);

  const message = `k3s's certificates expire in ${Math.ceil(days)} days: ${what}${waits}`;
  const window = renewalDays(first, version);
  if (days > window) {
    const then = timer === 'on' ? `The timer ${RENEWAL_TIMER} does it then.` : 'Run `slipway renew` then.';
    return warn(id, message, `k3s ${version} renews them only in their last ${window} days. ${then}`);
  }
  const tonight = ` The timer ${RENEWAL_TIMER} tries each night: see \`journalctl -u ${RENEWAL_TIMER}\`.`;
  return warn(id, message, fix + (timer === 'on' && isRunning ? tonight : ''));
}

/**
 * Uses the expiry date in the Node's annotation. Restarting k3s on that node changes the real date, but not the
 * annotation.
 */
export function reportedExpiry(node: Node): Finding | undefined {
  const { name, annotations, labels } = node.metadata;
  const end = new Date(annotations?.[EXPIRY_ANNOTATION] ?? Number.NaN);
  if (!(daysLeft(end) <= WARN_DAYS)) return undefined;
  const id = `node.${name}`;
  const renew = `Run \`slipway renew\` on ${name}.`;
  if (daysLeft(end) > 0)
    return warn(`${id}.certificates`, `Node ${name} has reported a certificate that ${describeEnd(end)}.`, renew);

  const heardAt = node.status?.conditions?.find(({ type }) => type === 'Ready')?.lastHeartbeatTime;
  // A node that sent a heartbeat well after that date must have renewed its certificates.
  if (isTrue(node, 'Ready') || Date.parse(String(heardAt)) > end.getTime() + DAY_MS) return undefined;
  const fix = labels?.['node-role.kubernetes.io/control-plane'] ? renew : rejoin(`on ${name}`);
  return fail(id, `Node ${name} is not ready: its certificates ${describeEnd(end)}.`, fix);
}
