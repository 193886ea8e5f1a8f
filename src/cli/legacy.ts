// What the commands that are not yet actions still need. It goes with the last of them.

import { preflightError } from '../actions/action.ts';
import type { Finding } from '../engine/findings.ts';
import { findRunningTarget } from '../target/open.ts';
import type { Target } from '../target/target.ts';
import { execute } from './execute.ts';
import { terminalPrompts } from './prompts.ts';
import type { Session } from './session.ts';
export const DRY_RUN_OVER = 'This was a dry run: nothing was changed.';
export const runningTarget = (session: Session): Promise<Target> => findRunningTarget(session.caller);
export const askUnseen = (question: string, signal: AbortSignal): Promise<string> =>
  terminalPrompts(signal)?.secret(question) as Promise<string>;
export const askText = (question: string, signal: AbortSignal): Promise<string> =>
  terminalPrompts(signal)?.text(question) as Promise<string>;
export function passChecks(session: Session, { findings }: { findings: Finding[] }): void {
  session.report(findings);
  const error = preflightError({ findings }, []);
  if (error) throw error;
}
export function confirmRemoval(session: Session, { goes, stays }: { goes: string[]; stays: string[] }): Promise<void> {
  return execute(session, session.caller, { target: 'the cluster', removes: goes, keeps: stays, plan: [] });
}
