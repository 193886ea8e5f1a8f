import { EXIT, SlipwayError, toSlipwayError } from '../../engine/errors.ts';
import { stepsOf } from '../../engine/plan.ts';
import type { Removal as PlannedRemoval } from '../../engine/removal.ts';
import type { Step } from '../../engine/step.ts';
import { commandLine } from '../../host/exec.ts';
import { fold } from '../output/streams.ts';
import type { Session } from '../session.ts';

/** A plan that takes things away, with the words for it. */
export interface Removal {
  goes: string[];
  stays: string[];
  steps: Step[];
}

export function combine(...removals: Partial<Removal>[]): Removal {
  return {
    goes: removals.flatMap(({ goes = [] }) => goes),
    stays: removals.flatMap(({ stays = [] }) => stays),
    steps: removals.flatMap(({ steps = [] }) => steps),
  };
}

/** Lists what goes and what stays, and asks. With no terminal only --force will do: --yes is given too lightly. */
export async function confirmRemoval(
  session: Session,
  { goes, stays }: Pick<Removal, 'goes' | 'stays'>,
): Promise<void> {
  const list = (items: string[]): string => items.map((item) => `  - ${fold('stderr', item, 4)}\n`).join('');
  Object.assign(session.result, { removes: goes, keeps: stays });
  if (goes.length > 0) session.note(`This removes:\n${list(goes)}`);
  if (stays.length > 0) session.note(`This stays:\n${list(stays)}`);
  if (goes.length === 0 || session.settings.force || session.settings.dryRun) return;
  if (session.interactive) return session.confirm('Remove it?', false);
  throw new SlipwayError('not-confirmed', 'There is no terminal to ask on, so nothing was removed.', {
    fix: `Run \`${commandLine(['slipway', ...session.argv, '--force'])}\`. Piped, that is \`curl … | bash -s -- --force\`: in \`FORCE=true curl … | bash\` only curl sees the variable.`,
  });
}

/** A plain failure, with the exit code that tells which part of a removal failed. */
export function withExitCode(error: unknown, exitCode: number): SlipwayError {
  const { code, message, evidence, fix, exitCode: own } = toSlipwayError(error);
  return new SlipwayError(code, message, {
    evidence,
    fix,
    exitCode: own === EXIT.failed && code !== 'already-running' ? exitCode : own,
  });
}

export const fromPlan = ({ removes, keeps, plan }: PlannedRemoval): Removal => ({
  goes: removes,
  stays: keeps,
  steps: stepsOf(plan),
});
