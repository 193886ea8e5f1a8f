// The part that `install --app` adds to an install.

import { isStep } from '../apps/framework/app.ts';
import { withDefaults } from '../apps/framework/inputs.ts';
import { missingPrerequisite } from '../apps/framework/install.ts';
import { AppRecord } from '../apps/framework/record.ts';
import { stepId } from '../apps/framework/steps.ts';
import { readRequests } from '../apps/list.ts';
import type { Caller } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import type { Step, StepResult } from '../engine/step.ts';
import { waive } from '../preflight/check.ts';
import { describeTarget, type Target } from '../target/target.ts';
import type { Action, Report } from './action.ts';
import { installApps, resolveInputs } from './app-install.ts';
import { type RecipeRun, recipeConsent } from './recipe-consent.ts';

export interface AppsOfInstall {
  /** Before any change: inputs, prerequisites and consent. `addons` are those that the install brings. */
  check(target: Target, addons: string[]): Promise<Pick<Action, 'findings' | 'overview' | 'consent' | 'outline'>>;
  /** After the cluster's own steps. An app's other checks need the finished cluster. */
  install(target: Target, steps: StepResult[]): Promise<Action | Report>;
}

export async function readApps(caller: Caller): Promise<AppsOfInstall> {
  const { agentVia } = caller.overrides;
  if (agentVia === 'docker' || agentVia === 'binary') {
    const message = `An app needs a cluster, and --agent-via ${agentVia} makes none.`;
    throw usageError('bad-usage', message, 'Install the app on a cluster with `slipway app install`.');
  }
  const requests = await readRequests(caller.settings.app, caller.settings);
  /** Those that are yet to be installed, with their steps as far as they can be known before the cluster is ready. */
  let coming: RecipeRun[] = [];

  return {
    async check({ cluster, apiReachable, local, settings }, addons) {
      // A stopped cluster may remember the inputs, and hold the prerequisites.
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
        return { target: describeTarget(target), plan: coming.map(outlineOf) };
      const agreed = requests.map((request) => ({
        ...request,
        isAgreed: coming.some(({ app }) => app === request.app),
      }));
      return installApps(caller, target, agreed);
    },
  };
}

/** Steps that are shown, and never run. */
function outlineOf({ app, steps }: RecipeRun): Step[] {
  return steps.map(({ id, title }) => ({
    id: stepId({ kind: 'app', name: app.name }, id),
    title,
    inspect: async () => 'needed',
    apply: () => Promise.reject(new Error(`${id} is only an outline`)),
  }));
}
