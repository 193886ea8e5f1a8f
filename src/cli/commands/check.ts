import { planAddons } from '../../addons/plan.ts';
import type { Finding } from '../../engine/findings.ts';
import { accessFailure } from '../../preflight/cluster.ts';
import { takeBundle } from '../bundle/take.ts';
import { checkOnHost } from '../forms/on-host.ts';
import { chooseTarget } from '../install/choose-target.ts';
import { describePlan } from '../install/overview.ts';
import { checkTarget, hostCapacity, permittedFixes, requirePassed } from '../install/preflight.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const { fix, dryRun, yes, online } = session.settings;
  if (!fix) session.readOnly();
  const bundle = await takeBundle(session);
  if (!session.settings.bundle && (await checkOnHost(session))) return;
  const target = await chooseTarget(session, { changes: fix && !dryRun }).catch((error) => {
    const findings = [accessFindingOf(error)];
    session.report(findings, { asResult: true });
    requirePassed({ findings, fixes: [] }, []);
    throw error;
  });
  const { cluster, settings, receipt, local } = target;
  await bundle.fit(target);
  const [checked, components] = await Promise.all([
    checkTarget(session, target, online),
    planAddons(cluster, settings, target.apiReachable ? undefined : local && hostCapacity(local), session.signal).catch(
      (error) => ({ findings: [accessFindingOf(error)] }),
    ),
  ]);
  checked.findings = [
    ...checked.findings.filter(
      ({ id, level }) => level === 'fail' || !components.findings.some((each) => each.id === id),
    ),
    ...components.findings,
  ];
  session.report(checked.findings, { asResult: true });

  const fixes = fix ? permittedFixes(session, checked) : [];
  if (fixes.length > 0 && !yes && !dryRun) {
    session.note(`\n${describePlan(await session.preview(fixes, { receipt }))}\n`);
    await session.confirm('Apply these fixes?');
  }
  await session.run(fixes, { receipt });
  requirePassed(checked, fixes, fix ? 'give --yes as well' : 'run `slipway check --fix`', fixes.length > 0 && !dryRun);
}

/** A cluster that cannot be reached or read is what a check is meant to find. Any other error stays one. */
function accessFindingOf(error: unknown): Finding {
  const finding = accessFailure(error);
  if (!finding) throw error;
  return finding;
}
