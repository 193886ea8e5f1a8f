import { isStep } from '../apps/framework/app.ts';
import { shownValues, withDefaults } from '../apps/framework/inputs.ts';
import { planApp } from '../apps/framework/install.ts';
import { AppRecord } from '../apps/framework/record.ts';
import { stepId } from '../apps/framework/steps.ts';
import { type AppRequest, chooseValues } from '../apps/framework/values.ts';
import { readRequests } from '../apps/list.ts';
import type { Caller } from '../engine/caller.ts';
import { Receipt } from '../engine/receipt.ts';
import { previewPlan } from '../engine/runner.ts';
import type { Values } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import { waive } from '../preflight/check.ts';
import { findRunningTarget } from '../target/open.ts';
import { describeTarget, type Target } from '../target/target.ts';
import type { Action, Report } from './action.ts';
import { askFirst, recipeConsent, sendsVariables } from './recipe-consent.ts';

export async function run(caller: Caller, names: string[]): Promise<Action | Report> {
  const requests = await readRequests(names, caller.settings);
  return installApps(caller, await findRunningTarget(caller), requests);
}

/** The values of an app's inputs, and its record, where there is a cluster to read them from. */
export async function resolveInputs(
  caller: Caller,
  { app, given }: AppRequest,
  record?: AppRecord,
  kube?: Kube,
): Promise<Values> {
  const prompts = caller.settings.yes ? undefined : caller.prompts;
  return chooseValues(app, { given, remembered: record?.inputs, kube, prompts });
}

/** One action for each app in turn, which checks, installs and verifies it. `earlier` is the JSON of those before. */
export async function installApps(
  caller: Caller,
  target: Target,
  [request, ...rest]: (AppRequest & { isAgreed?: boolean })[],
  earlier: object[] = [],
): Promise<Action | Report> {
  if (!request) return {};
  const { app } = request;
  const { cluster } = target;
  const { signal } = caller;
  const [record, kube] = await Promise.all([AppRecord.open(cluster, 'app', app.name, signal), cluster.kube(signal)]);
  const chosen = await resolveInputs(caller, request, record, kube);
  const steps = app.parts(withDefaults(app.inputs, chosen), 'install').filter(isStep);
  const sends = sendsVariables({ ...request, steps });
  // A dry run asks nothing, so it makes such calls only with --yes.
  const settings = sends && !target.settings.yes ? { ...target.settings, online: false } : target.settings;
  const { findings, plan, values } = await planApp(app, chosen, { cluster, settings, record }, signal);

  // Commands that are done need no consent.
  const isAsked = app.recipe && !request.isAgreed;
  const mayPreview = isAsked && !sends && steps.some(({ command }) => command);
  const previewed = mayPreview ? await previewPlan(plan, Receipt.unsaved(), signal) : [];
  const done = previewed.filter(({ outcome }) => outcome !== 'planned').map(({ id }) => id);
  const pending = steps.filter(({ id }) => !done.includes(stepId(record, id)));
  const { overview = [], consent } = recipeConsent(isAsked ? [{ ...request, steps: pending }] : []);

  const inputs = (): Values => shownValues(app.inputs, values());
  const apps = (verified: boolean): object[] => [...earlier, { name: app.name, verified, inputs: inputs() }];
  const table = Object.entries(inputs()).map(([name, value]) => [name, String(value)]);
  const showsInputs = table.length > 0 && (settings.dryRun || !record.remembers(chosen));
  const heading = { target: describeTarget(target), settings: target.settings, json: { apps: apps(false) } };
  const checks = {
    findings: waive(findings, settings),
    overview: [showsInputs && { title: `Inputs of ${app.name}`, table }, ...overview],
    consent,
  };
  const change: Action = {
    ...heading,
    cluster,
    plan,
    async report(results) {
      const how = results.some(({ outcome }) => outcome === 'changed') ? 'is installed' : 'is installed and unchanged';
      const text = [{ headline: `${app.name} ${how}.` }, ...(app.nextSteps?.(values()) ?? [])];
      return { text, json: { apps: apps(true) } };
    },
    next: () => installApps(caller, target, rest, apps(!settings.dryRun)),
  };
  return sends ? askFirst({ ...heading, ...checks }, async () => change) : { ...change, ...checks };
}
