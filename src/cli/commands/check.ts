import { planComponents } from '../../apps/components.ts';
import { takeBundle } from '../bundle/take.ts';
import { chooseTarget } from '../install/choose-target.ts';
import { describePlan } from '../install/overview.ts';
import { checkTarget, permittedFixes, requirePassed } from '../install/preflight.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const { fix, dryRun, yes, online } = session.settings;
  if (!fix) session.readOnly();
  const bundle = await takeBundle(session);
  const target = await chooseTarget(session, { changes: fix && !dryRun });
  const { cluster, settings, receipt, local } = target;
  await bundle.fit(target);
  const [checked, components] = await Promise.all([
    checkTarget(session, target, online),
    planComponents(cluster, settings, target.answers ? undefined : local?.site.facts, session.signal),
  ]);
  checked.findings.push(...components.findings);
  session.report(checked.findings, { asResult: true });

  const fixes = fix ? permittedFixes(session, checked) : [];
  if (fixes.length > 0 && !yes && !dryRun) {
    session.note(`\n${describePlan(await session.preview(fixes, { receipt }))}\n`);
    await session.confirm('Apply these fixes?');
  }
  await session.run(fixes, { receipt });
  requirePassed(checked, fixes, fix ? 'give --yes as well' : 'run `slipway check --fix`');
}
