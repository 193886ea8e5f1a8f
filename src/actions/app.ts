import { type App, isStep } from '../apps/framework/app.ts';
import { inputName, inputVariables, shownValues, withDefaults } from '../apps/framework/inputs.ts';
import { missingPrerequisite, planApp } from '../apps/framework/install.ts';
import { describeEntry } from '../apps/framework/inventory.ts';
import { AppRecord, recorded } from '../apps/framework/record.ts';
import { stepId } from '../apps/framework/steps.ts';
import { planAppRemoval, readOwned } from '../apps/framework/uninstall.ts';
import { type AppRequest, chooseValues } from '../apps/framework/values.ts';
import { APPS, builtInApp, findApp, isRecipePath, readRequests } from '../apps/list.ts';
import { renderApp, toYaml } from '../apps/render/render.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import type { Step, StepResult } from '../engine/plan.ts';
import { Receipt } from '../engine/receipt.ts';
import { previewPlan } from '../engine/runner.ts';
import type { Values } from '../engine/values.ts';
import { exec, which } from '../host/exec.ts';
import { isRoot } from '../host/paths.ts';
import type { Kube } from '../kube/client.ts';
import { describe, NAMESPACES } from '../kube/objects.ts';
import { waive } from '../preflight/check.ts';
import { suggest, unwrap } from '../settings/input.ts';
import { locate } from '../target/known.ts';
import { findRunningTarget } from '../target/open.ts';
import { commandForTarget, describeTarget, type Target } from '../target/target.ts';
import { type Action, localDataDir, type NextCommand, type Report, statusCommand } from './action.ts';
import { askFirst, beforeDownloading, type RecipeRun, recipeConsent, sendsVariables } from './recipe-consent.ts';
import { recoveryOf } from './recovery.ts';

export async function install(caller: Caller, names: string[]): Promise<Action | Report> {
  const requests = await readRequests(names, caller.settings);
  return installApps(caller, await findRunningTarget(caller), requests);
}

/** Resolves the values of an app's inputs. `record` and `kube` are set if there is a cluster to read values from. */
async function resolveInputs(
  caller: Caller,
  { app, given }: AppRequest,
  record?: AppRecord,
  kube?: Kube,
): Promise<Values> {
  const prompts = caller.settings.yes ? undefined : caller.prompts;
  return chooseValues(app, { given, remembered: record?.inputs, kube, prompts });
}

/**
 * Returns one action per app, in order. Each checks, installs and verifies its app. `earlier` is the JSON of the apps
 * before it.
 */
async function installApps(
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
  // A dry run never asks for confirmation, so it sends variables to other hosts only with --yes.
  const settings = sends && !target.settings.yes ? { ...target.settings, online: false } : target.settings;
  const { findings, plan, values } = await planApp(app, chosen, { cluster, settings, record }, signal);

  // A command whose work is already done will not run, so it needs no confirmation.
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
    recovery: recoveryOf(target.receipt, target.transactions),
    plan,
    dataDir: localDataDir(target),
    isAllNeeded: record.details.inventory.length === 0,
    nextCommands: [listCommand(target), statusCommand(target)],
    async report(results) {
      const how = results.some(({ outcome }) => outcome === 'changed') ? 'is installed' : 'is installed and unchanged';
      const text = [{ headline: `${app.name} ${how}.` }, ...(app.nextSteps?.(values()) ?? [])];
      return { text, json: { apps: apps(true) } };
    },
    next: () => installApps(caller, target, rest, apps(!settings.dryRun)),
  };
  return sends ? askFirst({ ...heading, ...checks }, async () => change) : { ...change, ...checks };
}

/** The part that `install --app` adds to an install. */
interface AppsOfInstall {
  /**
   * Checks inputs and prerequisites, and prepares the confirmation, before any change. `addons` are the add-ons that
   * this install deploys.
   */
  check(target: Target, addons: string[]): Promise<Pick<Action, 'findings' | 'overview' | 'consent' | 'outline'>>;
  /** Runs after the cluster's steps, because the remaining checks of an app need the finished cluster. */
  install(target: Target, steps: StepResult[]): Promise<Action | Report>;
}

export async function readApps(caller: Caller): Promise<AppsOfInstall> {
  const { agentVia } = caller.overrides;
  if (agentVia === 'docker' || agentVia === 'binary') {
    const message = `An app needs a cluster, and --agent-via ${agentVia} does not create one.`;
    throw usageError('bad-usage', message, 'Install the app on a cluster with `slipway app install`.');
  }
  const requests = await readRequests(caller.settings.app, caller.settings);
  /** The apps that are not installed yet, with the steps that are known before the cluster is ready. */
  let coming: RecipeRun[] = [];

  return {
    async check({ cluster, apiReachable, local, settings }, addons) {
      // A stopped cluster may have saved inputs and installed prerequisites, which cannot be read yet.
      if (!apiReachable && local?.state !== 'absent') return {};
      const kube = apiReachable ? await cluster.kube(caller.signal) : undefined;
      const findings: Finding[] = [];
      coming = [];
      for (const request of requests) {
        const { app } = request;
        const record = kube && (await AppRecord.open(cluster, 'app', app.name, caller.signal));
        const values = withDefaults(app.inputs, await resolveInputs(caller, request, record, kube));
        for (const needed of settings.withPrerequisites ? [] : (app.prerequisites?.(values) ?? [])) {
          const isThere = addons.includes(needed.name) || (kube && (await needed.isPresent(kube)));
          if (!isThere) findings.push(missingPrerequisite(app, needed));
        }
        if (record?.details.state !== 'installed')
          coming.push({ ...request, steps: app.parts(values, 'install').filter(isStep) });
      }
      const failures = waive(findings, settings).filter(({ level }) => level === 'fail');
      return { ...recipeConsent(coming), findings: failures, outline: coming.map(outlineOf) };
    },

    async install(target, steps) {
      // In a dry run the cluster may not be ready.
      if (steps.some(({ outcome }) => outcome === 'planned'))
        return { target: describeTarget(target), plan: coming.map(outlineOf), isAllNeeded: true };
      const agreed = requests.map((request) => ({
        ...request,
        isAgreed: coming.some(({ app }) => app === request.app),
      }));
      return installApps(caller, target, agreed);
    },
  };
}

/** Returns steps that are only shown in the plan and never run. */
function outlineOf({ app, steps }: RecipeRun): Step[] {
  return steps.map(({ id, title }) => ({
    id: stepId({ kind: 'app', name: app.name }, id),
    title,
    apply: () => Promise.reject(new Error(`${id} is only an outline`)),
  }));
}

const STATES = { installing: 'unfinished', installed: 'installed', removed: 'removed, data kept' };

export async function list(caller: Caller, [name]: string[]): Promise<Report> {
  if (name) return describeInputs(await findApp(name));

  const states = await readStates(caller);
  const recipes = [...(states?.keys() ?? [])].filter((each) => !builtInApp(each));
  const apps = [...APPS, ...recipes.map((each) => ({ name: each, summary: 'From a recipe' }))].map((app) => ({
    name: app.name,
    summary: app.summary,
    state: states && (states.get(app.name) ?? 'not installed'),
  }));
  const table = apps.map((app) => [app.name, ...(app.state ? [app.state] : []), app.summary]);
  return { json: { apps }, text: [{ table }] };
}

function listCommand(target: Target): NextCommand {
  return [commandForTarget(target, 'app', 'list'), 'Show the installed apps'];
}

async function hasPasswordlessSudo(): Promise<boolean> {
  const sudo = which('sudo');
  return !!sudo && (await exec([sudo, '-n', 'true'])).code === 0;
}

/** Returns undefined if the states cannot be read. The list is useful without them, so it asks for no password. */
async function readStates(caller: Caller): Promise<Map<string, string> | undefined> {
  try {
    if ((await locate(caller.settings))?.type === 'k3s' && !isRoot() && !(await hasPasswordlessSudo())) {
      caller.note('To see which apps are installed on k3s, run `sudo slipway app list`.');
      return undefined;
    }
    const { cluster } = await findRunningTarget(withoutLocks(caller));
    return new Map(recorded(await cluster.receipt(), 'app').map(({ name, state }) => [name, STATES[state]]));
  } catch (error) {
    if (!(error instanceof SlipwayError) || caller.overrides.kubeconfig || caller.overrides.context) throw error;
    caller.note(`The list does not show which apps are installed. ${error.message}`);
    return undefined;
  }
}

function describeInputs(app: App): Report {
  const inputs = Object.entries(app.inputs).map(([key, input]) => ({
    name: inputName(key),
    help: input.help,
    required: !!input.required,
    secret: !!input.secret,
    default: input.default,
    variables: inputVariables(app.name, key, input),
  }));
  const table = inputs.map((input) => {
    const notes = [
      input.required && 'required',
      input.default !== undefined && `default: ${input.default}`,
      input.secret && `secret: ${input.variables[0]} or ${input.name}-file`,
    ].filter(Boolean);
    return [input.name, notes.length > 0 ? `${input.help} (${notes.join('; ')})` : input.help];
  });
  const { name, summary } = app;
  return { json: { app: { name, summary, inputs } }, text: [{ title: `${name}: ${summary}\n`, table }] };
}

export async function render(caller: Caller, names: string[]): Promise<Action | Report> {
  const requests = await readRequests(names, caller.settings);
  return beforeDownloading(requests, async () => {
    const [{ app, given }] = requests as [AppRequest];
    const rendered = await renderApp(app, given, caller.settings, caller);
    // The output contains no secrets, and redaction would corrupt the examples in CRD descriptions.
    return { json: rendered, text: [{ unredacted: toYaml(rendered).trimEnd() }] };
  });
}

export async function uninstall(caller: Caller, [written = '']: string[]): Promise<Action | Report> {
  const app = isRecipePath(written) ? await findApp(written) : builtInApp(written);
  const name = app?.name ?? unwrap(written).toLowerCase();
  const target = await findRunningTarget(caller);
  const { cluster, settings } = target;
  const installed = recorded(await cluster.receipt(), 'app').map((each) => each.name);
  if (!installed.includes(name)) {
    const text = [
      `${name} was not installed by Slipway here, so there is nothing to remove.${suggest(name, installed)}`,
    ];
    return { settings, text };
  }

  const record = await AppRecord.open(cluster, 'app', name, caller.signal);
  const { findings, ...removal } = await planAppRemoval(app, { cluster, settings, record }, caller.signal);
  const namespaces = record.details.inventory.filter(({ kind }) => kind === NAMESPACES.kind);
  const { purge } = settings;
  return {
    ...{ target: describeTarget(target), settings, cluster },
    recovery: recoveryOf(target.receipt, target.transactions),
    ...removal,
    nextCommands: [listCommand(target)],
    findings: waive(findings, settings),
    async report() {
      const kept = purge
        ? (await readOwned(await cluster.kube(caller.signal), namespaces, record.owner)).map(describe)
        : record.details.inventory.map(describeEntry);
      const lines = purge ? kept.map((line) => `${line}, because it contains other objects`) : [...kept, 'its inputs'];
      const text = [
        { headline: `${name} is removed${purge ? ', with its data' : ''}.` },
        lines.length > 0 && `Kept:\n${lines.map((line) => `  - ${line}`).join('\n')}`,
        !purge && `To delete those too, run \`${commandForTarget(target, 'app', 'uninstall', name, '--purge')}\`.`,
      ];
      return { text, json: { kept } };
    },
  };
}
