import { type App, isStep } from '../../apps/framework/app.ts';
import { shownValues } from '../../apps/framework/inputs.ts';
import { planApp } from '../../apps/framework/install.ts';
import { AppRecord } from '../../apps/framework/record.ts';
import { stepId } from '../../apps/framework/steps.ts';
import { carryVariables, chooseValues, type Origins, readInputs } from '../../apps/framework/values.ts';
import { findApp } from '../../apps/list.ts';
import { usageError } from '../../engine/errors.ts';
import { stepsOf } from '../../engine/plan.ts';
import type { Values } from '../../engine/values.ts';
import { waive } from '../../preflight/check.ts';
import type { Target } from '../../target/target.ts';
import { askText, askUnseen, passChecks } from '../legacy.ts';
import { fold, paint } from '../output/streams.ts';
import { table } from '../output/text.ts';
import type { Session } from '../session.ts';

/** An app that the user named, with the inputs given for it in this run. */
export interface Request {
  app: App;
  given: Values;
  /** The user has seen its commands and agreed. */
  approved?: boolean;
}

/** Reads and checks all that needs no cluster. Call it before Slipway may become root. */
export async function readRequests(session: Session, names: string[]): Promise<Request[]> {
  const apps = await Promise.all([...new Set(names)].map(findApp));
  const twice = apps.find((app, index) => apps.findIndex(({ name }) => name === app.name) !== index);
  if (twice) throw usageError('bad-usage', `Two of the apps are named ${twice.name}.`, 'Give each app once.');
  const requests = readInputs(apps, session.settings, process.env);
  carryVariables(apps, process.env);
  return requests;
}

export function asker({ interactive, settings, signal }: Session): Origins['ask'] {
  if (!interactive || settings.yes) return undefined;
  return (question, input) => (input.secret ? askUnseen : askText)(question, signal);
}

/** Checks, installs and verifies one app on a cluster that answers. */
export async function installApp(session: Session, { cluster, settings }: Target, request: Request): Promise<void> {
  const { app, given } = request;
  const { signal } = session;
  const [record, kube] = await Promise.all([AppRecord.open(cluster, 'app', app.name, signal), cluster.kube(signal)]);
  const chosen = await chooseValues(app, { given, remembered: record.inputs, kube, ask: asker(session) });
  const plan = await planApp(app, chosen, { cluster, settings, record }, signal);
  const inputs = (): Values => shownValues(app.inputs, plan.values());
  const outcome = { name: app.name, verified: false, inputs: inputs() };
  session.result.apps = [...((session.result.apps as object[] | undefined) ?? []), outcome];

  if (!record.remembers(chosen) || settings.dryRun) {
    const rows = Object.entries(inputs()).map(([name, value]) => [name, String(value)]);
    if (rows.length > 0) session.note(`\nInputs of ${app.name}\n${table(rows)}\n`);
  }
  passChecks(session, { findings: waive(plan.findings, settings) });

  const commands = new Map(
    app
      .parts(plan.values(), 'install')
      .filter(isStep)
      .flatMap(({ id, command }) => (command ? [[stepId(record, id), command]] : [])),
  );
  if (app.recipe && commands.size > 0 && !request.approved) {
    const planned = (await session.preview(stepsOf(plan.plan))).filter((step) => step.outcome === 'planned');
    await approveCommands(
      session,
      app,
      planned.flatMap(({ id }) => commands.get(id) ?? []),
    );
  }
  const steps = await session.run(stepsOf(plan.plan), { cluster });
  if (settings.dryRun) return;

  Object.assign(outcome, { verified: true, inputs: inputs() });
  const how = steps.some((step) => step.outcome === 'changed') ? 'is installed' : 'is installed and unchanged';
  session.say(`\n${paint('stdout', 'bold', `${app.name} ${how}.`)}`);
  for (const line of app.nextSteps?.(plan.values()) ?? []) session.say(fold('stdout', line, 0));
}

/** A recipe is someone else's code, so its commands run only once they have been shown and allowed. */
export async function approveCommands(session: Session, app: App, commands: string[]): Promise<void> {
  if (commands.length === 0) return;
  // Escape sequences could hide a part of the command.
  const visible = (text: string): string =>
    text.replace(/[^\P{C}\n]/gu, (odd) => `\\u{${odd.codePointAt(0)?.toString(16)}}`);
  session.note(`The recipe ${app.recipe} runs these commands on this machine:`);
  for (const command of commands) session.note(`  ${visible(command).replaceAll('\n', '\n    ')}`);
  if (session.settings.yes || session.settings.dryRun) return;
  if (session.interactive) return session.confirm('Run them?', false);
  throw usageError(
    'commands-not-confirmed',
    'There is no terminal on which to ask whether those commands may run. Nothing was changed.',
    'Read them, then run the same command with --yes.',
  );
}
