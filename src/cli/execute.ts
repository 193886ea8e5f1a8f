// Every change goes through this file. It names the target, shows the checks and the lists, gets consent, and runs the plan.

import { type Action, mayFixHost, type PlanRunner, preflightError, type Report } from '../actions/action.ts';
import type { Caller } from '../engine/caller.ts';
import { NOTHING_CHANGED, SlipwayError } from '../engine/errors.ts';
import { certain, independent, type Plan, parallel, type Step, stepsOf } from '../engine/plan.ts';
import { Receipt } from '../engine/receipt.ts';
import { previewPlan } from '../engine/runner.ts';
import { removeDeadScratch } from '../host/delete.ts';
import { commandLine } from '../host/exec.ts';
import { exists } from '../host/files.ts';
import { flushFileSystems } from '../host/move.ts';
import { removeNotedPartial } from '../host/partial.ts';
import { describeText, fold } from './output.ts';
import type { Session } from './session.ts';

/** Runs the stages in order, and shows their reports. */
export async function execute(session: Session, caller: Caller, first: Action | Report): Promise<void> {
  const actions: Action[] = [];
  try {
    for (let stage: Action | Report | undefined = first; stage; stage = await stage.next?.(session.steps)) {
      if ('plan' in stage) {
        actions.push(stage);
        // A later stage was planned with the same open transactions, which the first stage has already recovered.
        const isRecovered = actions.slice(0, -1).some(({ recovery }) => recovery);
        await act(session, caller, stage, isRecovered ? undefined : stage.recovery?.first);
      } else show(session, stage);
    }
  } finally {
    for (const action of actions.reverse()) await action.cleanUp?.();
  }
  if (actions.length > 0 && caller.settings.dryRun) session.say('\nThis was a dry run: nothing was changed.');
}

function show(session: Session, report: Report): void {
  const { settings, findings = [], warnings = [], text = [], json, unredactedJson, error } = report;
  session.settings = settings ?? session.settings;
  session.changed ||= !!report.changed;
  session.afterwards ??= report.afterwards;
  session.nextCommands = report.nextCommands ?? session.nextCommands;
  Object.assign(session.result, json);
  Object.assign(session.unredacted, unredactedJson);
  session.report(warnings);
  session.report(findings, { asResult: true });
  for (const each of text) session.say(each);
  if (error) throw error;
}

async function act(session: Session, caller: Caller, action: Action, recover: Plan): Promise<void> {
  const { target, removes, keeps, plan } = action;
  if (session.result.target !== target) caller.note(`Target: ${target}`);
  const { settings, nextCommands } = action;
  show(session, { settings, nextCommands, json: { target, ...action.json, ...(removes && { removes, keeps }) } });

  session.report(action.findings ?? []);
  const fixes = mayFixHost(caller) ? (action.fixes ?? []) : [];
  const refusal = preflightError(action, fixes);
  if (refusal) throw refusal;

  for (const text of action.overview ?? []) if (text) session.note(`\n${describeText('stderr', text)}\n`);
  for (const [title, items = []] of [['This removes', removes] as const, ['This keeps', keeps] as const])
    if (items.length > 0)
      session.note(`\n${title}:\n${items.map((item) => `  - ${fold('stderr', item, 4)}\n`).join('')}`);
  // An action may give the fixes a later place in its plan.
  const placed = typeof plan === 'function' ? [] : stepsOf(parallel(plan, action.outline));
  const early = fixes.filter((fix) => !placed.includes(fix));
  const whole = typeof plan === 'function' ? undefined : wholePlan(action, [recover, early, plan]);
  await requireConsent(session, caller, action, fixes, whole);

  const run: PlanRunner = (part) => session.runPlan(part, action);
  if (!caller.settings.dryRun) await removeDeadScratch(removeNotedPartial);
  const earlier = session.steps.length;
  const result = typeof plan === 'function' ? await plan(run) : await run([whole, action.recovery?.last]);
  session.showPlan(session.steps.slice(earlier));
  const [failure] = result?.failures ?? [];
  const error =
    failure && result && (action.onFailure ? await action.onFailure(failure.error, result, run) : failure.error);
  if (error) throw error;
  if (caller.settings.dryRun) return;
  if (session.changed && action.dataDir && (await exists(action.dataDir)))
    await flushFileSystems([action.dataDir], caller.signal);
  if (action.report) show(session, await action.report(result?.steps ?? []));
}

function wholePlan({ isAllNeeded, removes }: Action, [recover, fixes, plan]: [Plan, Step[], Plan]): Plan {
  // The steps of a removal are built from what was found, so each of them has work to do.
  const own = isAllNeeded || removes ? certain(plan) : plan;
  // A fix to the host does not decide whether the action's steps are needed, but a recovery may.
  return [recover, fixes, stepsOf(recover).length > 0 ? own : independent(own)];
}

/**
 * --yes answers every question, and --force every question except the one about fixes to the host. Otherwise the user
 * is asked on the terminal. Without a terminal, only a plan that destroys nothing may run.
 */
async function requireConsent(
  session: Session,
  caller: Caller,
  action: Action,
  fixes: Step[],
  plan: Plan,
): Promise<void> {
  const { yes, force, dryRun } = caller.settings;
  const { removes, outline, receipt = Receipt.unsaved() } = action;
  const consent = action.consent ?? (removes?.[0] ? { question: 'Remove it?', destructive: true } : fixes[0] && {});
  if (!consent || action.isAgreed || yes || dryRun || (force && fixes.length === 0)) return;

  if (!caller.prompts) {
    if (!consent.destructive) return;
    const message = `There is no terminal to ask for confirmation, so nothing was ${removes ? 'removed' : 'changed'}.`;
    const fix = `Run \`${commandLine(['slipway', ...session.argv, '--force'])}\`. With the install script, run \`curl … | bash -s -- --force\`. In \`FORCE=true curl … | bash\`, only curl sees the variable.`;
    throw consent.refusal ?? new SlipwayError('not-confirmed', message, { fix });
  }
  if (!removes) session.showPlan(await previewPlan(parallel(plan, outline), receipt, caller.signal));
  if (await caller.prompts.yesOrNo(consent.question ?? 'Continue?', !consent.destructive)) return;
  throw new SlipwayError('cancelled', `Cancelled. ${NOTHING_CHANGED}`, {
    fix: 'Run the same command when you are ready.',
  });
}
