import { takeBundle } from '../bundle/take.ts';
import { type Caller, withIntent, withoutLocks } from '../engine/caller.ts';
import type { Finding } from '../engine/findings.ts';
import { count } from '../preflight/check.ts';
import { accessFailure } from '../preflight/cluster.ts';
import { withEffectiveSettings } from '../target/ineffective.ts';
import { isAboutHostAgent } from '../target/known.ts';
import { chooseTarget } from '../target/open.ts';
import { describeHost, type Target } from '../target/target.ts';
import { type Action, mayFixHost, preflightError, type Report, type Text } from './action.ts';
import { checkTarget, planAddonsFor } from './install-checks.ts';

/** Runs the preflight checks of an install. With --fix, it also applies the available fixes. */
export async function run(given: Caller): Promise<Report> {
  const { fix, dryRun, online, quiet } = given.settings;
  const { caller, bundle } = await takeBundle(fix ? withIntent(given, 'look') : withoutLocks(given), {
    changes: false,
  });
  if (!bundle && (await isAboutHostAgent(caller))) return (await import('./host-agent.ts')).check(withoutLocks(caller));
  let found: Target;
  try {
    found = await chooseTarget(caller, { changes: fix && !dryRun, isCheck: true });
  } catch (error) {
    const findings = [accessFinding(error)];
    return { findings, error: preflightError({ findings }, []) };
  }
  const effective = await withEffectiveSettings(caller, found);
  const target = (await bundle?.fit(effective)) ?? effective;
  const [host, addons] = await Promise.all([
    checkTarget(caller, target, online),
    planAddonsFor(caller, target).catch((error) => ({ findings: [accessFinding(error)] })),
  ]);
  const isRepeated = ({ id, level }: Finding): boolean =>
    level !== 'fail' && addons.findings.some((each) => each.id === id);
  const findings = [...host.findings.filter((finding) => !isRepeated(finding)), ...addons.findings];
  const fixes = fix && mayFixHost(caller) ? host.fixes : [];
  const error = preflightError({ ...host, findings }, fixes, fix ? 'pass --yes as well' : 'run `slipway check --fix`');
  const fixing: Action = {
    target: describeHost(),
    receipt: target.receipt,
    fixes,
    consent: { question: 'Apply these fixes?' },
    nextCommands: [['slipway install', 'Install on this host']],
    plan: [],
    next: async () => ({ error }),
  };
  const verdict: Report = error ? { error } : { text: [!quiet && describeSuccess(findings)] };
  return { settings: target.settings, findings, next: async () => (fixes.length > 0 ? fixing : verdict) };
}

function describeSuccess(findings: Finding[]): Text {
  const warnings = findings.filter(({ level }) => level === 'warn').length;
  return { headline: warnings > 0 ? `No check failed, with ${count(warnings, 'warning')}.` : 'No check failed.' };
}

/** An unreachable or unreadable cluster is reported as a failed check. Any other error is thrown. */
function accessFinding(error: unknown): Finding {
  const finding = accessFailure(error);
  if (!finding) throw error;
  return finding;
}
