// What stands between a plan and its first change.
import type { Finding } from '../../engine/findings.ts';
import type { Receipt } from '../../engine/receipt.ts';
import type { Step } from '../../engine/step.ts';
import type { Session } from '../session.ts';
import { describePlan } from './overview.ts';
import { permittedFixes, requirePassed } from './preflight.ts';

/** Shows the findings, and throws if a failure is left. Returns the fixes that are to be applied. */
export function passChecks(
  session: Session,
  { findings, fixes = [] }: { findings: Finding[]; fixes?: Step[] },
): Step[] {
  session.report(findings);
  const permitted = permittedFixes(session, { findings, fixes });
  requirePassed({ findings, fixes }, permitted);
  return permitted;
}

/** Shows what a plan would do, and asks, where there is someone to ask who has not said --yes. */
export async function confirmPlan(session: Session, plan: Step[], receipt: Receipt): Promise<void> {
  if (!session.interactive || session.settings.yes || session.settings.dryRun) return;
  session.note(`${describePlan(await session.preview(plan, { receipt }))}\n`);
  await session.confirm('Go ahead?');
}
