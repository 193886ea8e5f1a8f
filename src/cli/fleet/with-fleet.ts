import { resolve } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import { readFleet } from '../../fleet/file.ts';
import { FleetRun } from '../../fleet/run.ts';
import { openSsh } from '../../host/ssh.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { askUnseen } from '../legacy.ts';
import type { Session } from '../session.ts';
import { FLEET_INSTALLATION } from './commands.ts';

/** Reads the fleet file, does the work, and ends with one error for all the hosts that failed. */
export async function withFleet(session: Session, work: (run: FleetRun) => Promise<void>): Promise<void> {
  const fleet = readFleet(session.settings.fleetFile ?? resolve('fleet.yaml'), FLEET_INSTALLATION);
  const given = { ...fleet.given, ...session.overrides };
  // --timeout is for the steps on each host, not for all that a host does.
  session.settings = { ...resolveSettings(given), timeout: undefined };
  const { acceptNewHostKeys, sudoPassword } = session.settings;
  const ssh = openSsh({
    acceptNewHostKeys,
    sudoPassword: async (host) =>
      sudoPassword ??
      (session.interactive ? askUnseen(`Password for sudo (first needed on ${host})`, session.signal) : undefined),
  });
  const driver = {
    activity: session.activity,
    note: (text: string) => session.note(text),
    attempt: session.attempt.bind(session),
  };
  const run = new FleetRun(fleet, given, session.settings, driver, ssh);
  try {
    await work(run);
  } finally {
    session.result.hosts = fleet.hosts.map(({ id, role }) => {
      const failure = run.failures.get(id);
      const error = failure && {
        code: failure.code,
        message: failure.message,
        evidence: failure.evidence,
        fix: failure.fix,
      };
      return { host: id, role, plan: session.settings.dryRun ? (run.plans.get(id) ?? []) : undefined, error };
    });
    await run.close();
  }
  const failure = run.failure();
  if (failure) throw failure;
}

/** Shows the findings, and throws if one is a failure that will not be mended. */
export function requireFleetPassed(
  session: Session,
  findings: Finding[],
  willBeMended = new Set<Finding>(),
  fix?: string,
): void {
  session.report(findings);
  const failed = findings.filter((finding) => finding.level === 'fail' && !willBeMended.has(finding));
  if (failed.length === 0) return;
  const ids = [...new Set(failed.map(({ id }) => id))].join(', ');
  throw new SlipwayError('preflight-failed', `Checks failed: ${ids}. No host was changed.`, {
    fix: fix ?? 'Do what each failure says, then run the same command.',
  });
}
