import { readStatus } from '../../diagnostics/status.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { interruption } from '../../engine/runner.ts';
import { withTimeout } from '../../engine/wait.ts';
import { statusOnHost } from '../forms/on-host.ts';
import type { Session } from '../session.ts';
import { requireRunning } from '../target/running.ts';
import { findTarget } from '../target/target.ts';

const DEADLINE_MS = 60_000;

export async function run(session: Session): Promise<void> {
  session.readOnly();
  if (await statusOnHost(session)) return;
  const { cluster, settings, local } = await findTarget(session);
  if (local) requireRunning(local);

  const deadlineMs = settings.timeout ?? DEADLINE_MS;
  const signal = withTimeout(deadlineMs, session.signal);
  const { routing, findings } = await readStatus(cluster, settings, signal).catch((error) => {
    if (session.signal.aborted) throw interruption();
    if (!signal.aborted) throw error;
    throw new SlipwayError('timed-out', `The cluster did not answer within ${deadlineMs / 1000} s.`, {
      fix: 'Check its API server, or allow longer with --timeout.',
    });
  });
  session.result.routing = routing;
  session.report(findings, { asResult: true });

  const [first, ...others] = findings.filter(({ level }) => level === 'fail');
  if (!first) return;
  throw new SlipwayError('unhealthy', first.message, {
    evidence: others.length > 0 ? `Also failing: ${others.map(({ id }) => id).join(', ')}` : undefined,
    fix: first.fix ?? '',
  });
}
