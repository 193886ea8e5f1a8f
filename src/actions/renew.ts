import type { LocalCluster } from '../distros/distro.ts';
import { daysLeft, dueAmong, type K3sCertificate, readCertificates } from '../distros/k3s/certificates/dates.ts';
import { renewEntrySteps } from '../distros/k3s/certificates/entries.ts';
import { certificateFindings } from '../distros/k3s/certificates/findings.ts';
import {
  checkServerReachable,
  hasPermanentToken,
  isUrgent,
  postponed,
  type RenewalObstacle,
  unappliedChange,
} from '../distros/k3s/certificates/obstacles.ts';
import { awaitNodeCertificates, isTooSoon, K3S_RESTARTED, restartSteps } from '../distros/k3s/certificates/restart.ts';
import { turnSteps } from '../distros/k3s/certificates/turn.ts';
import { expiryStep } from '../distros/k3s/certificates/upkeep.ts';
import { kubeletCertificate } from '../distros/k3s/join/membership.ts';
import { installedRole, type Role } from '../distros/k3s/layout.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError, usageError, withEvidence } from '../engine/errors.ts';
import { type Plan, parallel, type StepResult } from '../engine/plan.ts';
import { previewPlan } from '../engine/runner.ts';
import { TIMER_VARIABLE } from '../host/systemd.ts';
import { describeEnd } from '../kube/expiry.ts';
import { openTarget } from '../target/open.ts';
import { K3S } from '../target/select.ts';
import { describeTarget, k3sSite, type Target } from '../target/target.ts';
import { type Action, changing, type Report } from './action.ts';

/**
 * Restarts k3s if that will renew a certificate, then updates the copies of the certificates and their recorded expiry.
 */
export async function run(caller: Caller): Promise<Action> {
  const { signal } = caller;
  const role = installedRole();
  if (!role) {
    const message = 'This host has no k3s, and Slipway renews only the certificates of k3s.';
    throw usageError('renew-not-k3s', message, 'Run this on a k3s server or worker.');
  }

  // Most nightly runs have nothing to do. Such a run must not take the host's lock, which would make another run fail.
  const seen = await openTarget(withoutLocks(caller), K3S);
  await awaitNodeCertificates(siteOf(seen), role, signal);
  const isIdle =
    (await readDue(seen, role)).length === 0 &&
    (await previewPlan(copySteps(seen, role), seen.receipt, signal)).every(({ outcome }) => outcome !== 'planned');
  if (isIdle) {
    const report = (): Promise<Report> => renewalReport(seen, role, [], signal);
    return { target: describeTarget(seen), settings: seen.settings, plan: copySteps(seen, role), report };
  }

  const target = await openTarget(caller, K3S);
  const due = await readDue(target, role);
  const [first] = due;
  if (first) await requireRestartable(caller, target, role, first);
  const turn =
    first && target.apiReachable ? turnSteps(String(target.settings.nodeName), isUrgent(first.end)) : undefined;
  return {
    ...changing(target),
    // Servers restart one at a time through `turn`, so the cluster's Lease is not needed.
    cluster: undefined,
    overview: [first && `${first.path} ${describeEnd(first.end)}.`],
    consent: first && { question: 'Restart k3s?' },
    plan: [
      turn?.take,
      first && restartSteps(siteOf(target), role, due),
      parallel(turn?.release, copySteps(target, role)),
    ],
    report: (steps) => renewalReport(target, role, steps, signal),
  };
}

const siteOf = (target: Target): LocalCluster => k3sSite(target) as LocalCluster;

function copySteps(target: Target, role: Role): Plan {
  const site = siteOf(target);
  return parallel(...renewEntrySteps(site), expiryStep(site, role, target.cluster.capabilities.ours));
}

/**
 * Returns the certificates that a restart would renew. A stopped k3s is not started, and renews them at its next start.
 */
async function readDue({ local, settings, receipt }: Target, role: Role): Promise<K3sCertificate[]> {
  const due = dueAmong(await readCertificates(role, settings), settings.kubernetesVersion);
  if (!due[0] || local?.state !== 'running' || (process.env[TIMER_VARIABLE] && isTooSoon(receipt, due[0]))) return [];
  const isLockedOut =
    role === 'worker' &&
    due.some(({ path, end }) => path === kubeletCertificate(settings) && daysLeft(end) <= 0) &&
    !(await hasPermanentToken());
  return isLockedOut ? [] : due;
}

async function requireRestartable(
  { signal, warn }: Caller,
  target: Target,
  role: Role,
  { end }: K3sCertificate,
): Promise<void> {
  const { apiError } = target;
  const blind: RenewalObstacle | undefined = apiError && {
    reason: `The other servers cannot be checked: ${withEvidence(apiError)}`,
    fix: apiError.fix,
  };
  const obstacles = [
    await unappliedChange(siteOf(target), role, signal),
    role === 'worker'
      ? await checkServerReachable(siteOf(target), daysLeft(end) <= 0, signal)
      : daysLeft(end) > 0 && blind,
  ].filter((each) => !!each);
  const decisive = obstacles.find(({ isFinal }) => isFinal || !isUrgent(end));
  if (decisive) throw postponed(decisive);
  for (const { reason } of obstacles)
    warn(
      'certificates.urgent',
      `${reason} The renewal continues, because the certificates are about to expire or have expired.`,
    );
}

async function renewalReport(target: Target, role: Role, steps: StepResult[], signal: AbortSignal): Promise<Report> {
  const findings = await certificateFindings(siteOf(target), role, signal);
  const certificates = await readCertificates(role, target.settings);
  const restarted = steps.some(({ id, outcome }) => id === K3S_RESTARTED && outcome === 'changed');
  const failure = findings.find(({ level }) => level === 'fail');
  const isStopped = target.local?.state !== 'running';
  return {
    findings,
    json: { restarted, certificates: certificates.map(({ path, end }) => ({ path, expires: end.toISOString() })) },
    text: [!restarted && (isStopped ? 'k3s is not running, and was not started.' : 'k3s was not restarted.')],
    error: failure && new SlipwayError('certificate-expired', failure.message, { fix: failure.fix ?? '' }),
  };
}
