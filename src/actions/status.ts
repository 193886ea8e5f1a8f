import { k3sHostFindings } from '../diagnostics/k3s-host.ts';
import { readStatus } from '../diagnostics/status.ts';
import { workerFindings } from '../diagnostics/worker.ts';
import { CERTIFICATE_FINDING } from '../distros/k3s/certificates/findings.ts';
import { withTimeout } from '../engine/async.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import { isAboutHostAgent } from '../target/known.ts';
import { kubeconfigStatus } from '../target/kubeconfig-findings.ts';
import { findTarget } from '../target/open.ts';
import { k3sSite, requireRunning, type Target } from '../target/target.ts';
import { transactionFinding } from '../target/transactions.ts';
import type { Report } from './action.ts';

const DEADLINE_MS = 60_000;

export async function run(given: Caller): Promise<Report> {
  const caller = withoutLocks(given);
  const report = await ((await isAboutHostAgent(caller))
    ? (await import('./host-agent.ts')).status(caller)
    : clusterStatus(caller));
  const [first, ...others] = report.findings?.filter(({ level }) => level === 'fail') ?? [];
  const evidence = others.length > 0 ? `Also failing: ${others.map(({ id }) => id).join(', ')}` : undefined;
  return {
    ...report,
    error: report.error ?? (first && new SlipwayError('unhealthy', first.message, { evidence, fix: first.fix ?? '' })),
  };
}

async function clusterStatus(caller: Caller): Promise<Report> {
  const target = await findTarget(caller, { forReport: true });
  const { settings, local, receipt, transactions, apiReachable } = target;
  const isLive = transactions.length > 0 && (await caller.isLocked(local ? undefined : receipt.cluster.uid));
  const open = transactions.map((each) => transactionFinding(each, isLive));
  // If an unfinished operation is why the cluster is down, the usual advice for a stopped cluster would be wrong.
  if (!apiReachable && open.some(({ level }) => level === 'fail')) return { settings, findings: open };

  const isWorker = k3sSite(target) && receipt.cluster.role === 'worker';
  const report = (isWorker ? workerReport : apiReport)(target, caller.signal).catch(
    // The host's findings are shown even if this fails, because they may explain the failure.
    (error): Report | Promise<never> => (error instanceof SlipwayError ? { error } : Promise.reject(error)),
  );
  const [onHost, { findings = [], ...rest }] = await Promise.all([k3sHostFindings(target, caller.signal), report]);
  // Expired certificates cause the other failures, so they are reported as the error.
  const expired = onHost.filter(({ id, level }) => id === CERTIFICATE_FINDING && level === 'fail');
  const all = new Set([...open, ...expired, ...findings, ...onHost]);
  const [cause] = expired;
  const error =
    cause && rest.error
      ? new SlipwayError(rest.error.code, cause.message, { evidence: rest.error.message, fix: cause.fix ?? '' })
      : rest.error;
  return { ...rest, settings, findings: [...all], error };
}

async function workerReport({ settings }: Target, signal: AbortSignal): Promise<Report> {
  const node = { name: settings.nodeName, role: 'worker', server: settings.server };
  return { findings: await workerFindings(settings, signal), json: { node } };
}

async function apiReport(target: Target, given: AbortSignal): Promise<Report> {
  const { cluster, settings, local } = target;
  if (local) requireRunning(local);
  const deadlineMs = settings.timeout ?? DEADLINE_MS;
  const signal = withTimeout(deadlineMs, given);
  const { routing, findings } = await readStatus(cluster, settings, signal).catch((error) => {
    if (!signal.aborted || given.aborted) throw error;
    throw new SlipwayError('timed-out', `The cluster did not respond within ${deadlineMs / 1000} s.`, {
      fix: 'Check its API server, or increase --timeout.',
    });
  });
  return { findings: [...findings, ...(await kubeconfigStatus(target))], json: { routing } };
}
