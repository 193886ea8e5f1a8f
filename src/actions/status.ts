import { readStatus } from '../diagnostics/status.ts';
import { withTimeout } from '../engine/async.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import { isAboutHostAgent } from '../target/known.ts';
import { findTarget } from '../target/open.ts';
import { requireRunning } from '../target/target.ts';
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
    error: first && new SlipwayError('unhealthy', first.message, { evidence, fix: first.fix ?? '' }),
  };
}

async function clusterStatus(caller: Caller): Promise<Report> {
  const { cluster, settings, local, receipt, transactions, apiReachable } = await findTarget(caller);
  const isLive = transactions.length > 0 && (await caller.isLocked(local ? undefined : receipt.cluster.uid));
  const open = transactions.map((each) => transactionFinding(each, isLive));
  // The advice for a cluster that is down would be wrong while one of these is the cause.
  if (!apiReachable && open.some(({ level }) => level === 'fail')) return { settings, findings: open };
  if (local) requireRunning(local);
  const deadlineMs = settings.timeout ?? DEADLINE_MS;
  const signal = withTimeout(deadlineMs, caller.signal);
  const { routing, findings } = await readStatus(cluster, settings, signal).catch((error) => {
    if (!signal.aborted) throw error;
    throw new SlipwayError('timed-out', `The cluster did not answer within ${deadlineMs / 1000} s.`, {
      fix: 'Check its API server, or allow longer with --timeout.',
    });
  });
  return { settings, findings: [...open, ...findings], json: { routing } };
}
