import { isStep } from '../../apps/framework/app.ts';
import { type Input, withDefaults } from '../../apps/framework/inputs.ts';
import { missingPrerequisite } from '../../apps/framework/install.ts';
import { AppRecord } from '../../apps/framework/record.ts';
import { stepId } from '../../apps/framework/steps.ts';
import { chooseValues, type Origins } from '../../apps/framework/values.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import type { Step } from '../../engine/step.ts';
import { waive } from '../../preflight/check.ts';
import type { Target } from '../../target/target.ts';
import { passChecks } from '../legacy.ts';
import type { Session } from '../session.ts';
import { approveCommands, asker, installApp, type Request, readRequests } from './install.ts';

/** The part that `install --app` adds to an install. */
export class AppsWithInstall {
  /** What each app will do, as far as that can be said before its cluster is ready. They are shown, never run. */
  readonly outline: Step[] = [];

  private constructor(
    private readonly session: Session,
    private readonly requests: Request[],
  ) {}

  static async read(session: Session): Promise<AppsWithInstall> {
    const { agentVia } = session.overrides;
    if (agentVia === 'docker' || agentVia === 'binary') {
      const message = `An app needs a cluster, and --agent-via ${agentVia} makes none.`;
      throw usageError('bad-usage', message, 'Install the app on a cluster with `slipway app install`.');
    }
    return new AppsWithInstall(session, await readRequests(session, session.settings.app));
  }

  /** Before any change: inputs, prerequisites and commands. An app's other checks need the finished cluster. */
  async check({ cluster, apiReachable, local, settings }: Target, plan: Step[]): Promise<void> {
    const { session } = this;
    // A stopped cluster may remember the inputs, and hold the prerequisites.
    if (!apiReachable && local?.state !== 'absent') return;
    const kube = apiReachable ? await cluster.kube(session.signal) : undefined;
    const findings: Finding[] = [];
    for (const request of this.requests) {
      const { app, given } = request;
      const record = kube && (await AppRecord.open(cluster, 'app', app.name, session.signal));
      const asked = new Set<Input>();
      const prompt = asker(session);
      const ask: Origins['ask'] =
        prompt &&
        ((question, input) => {
          asked.add(input);
          return prompt(question, input);
        });
      const chosen = await chooseValues(app, { given, remembered: record?.inputs, kube, ask });
      for (const [key, input] of Object.entries(app.inputs)) if (asked.has(input)) given[key] = chosen[key];

      const values = withDefaults(app.inputs, chosen);
      for (const needed of settings.withPrerequisites ? [] : (app.prerequisites?.(values) ?? [])) {
        const isComing = plan.some(({ id }) => id === `component.${needed.name}`);
        if (!isComing && !(kube && (await needed.isPresent(kube)))) findings.push(missingPrerequisite(app, needed));
      }
      if (record?.details.state === 'installed') continue;
      const actions = app.parts(values, 'install').filter(isStep);
      this.outline.push(...actions.map(({ id, title }) => planned(stepId({ kind: 'app', name: app.name }, id), title)));
      if (!app.recipe) continue;
      await approveCommands(
        session,
        app,
        actions.flatMap(({ command }) => command ?? []),
      );
      request.approved = true;
    }
    passChecks(session, { findings: waive(findings, settings).filter(({ level }) => level === 'fail') });
  }

  async install(target: Target): Promise<void> {
    const { session } = this;
    const isUnready = session.steps.some(({ outcome }) => outcome === 'planned');
    if (isUnready) return void (await session.run(this.outline));
    for (const request of this.requests) {
      await installApp(session, target, request).catch((error) => {
        if (!(error instanceof SlipwayError) || session.settings.dryRun) throw error;
        error.message = error.message.replace(
          'Nothing was changed',
          `The cluster is ready, but ${request.app.name} was not changed`,
        );
        throw error;
      });
    }
  }
}

function planned(id: string, title: string): Step {
  return {
    id,
    title,
    inspect: async () => 'needed',
    apply: () => Promise.reject(new Error(`${id} is only an outline`)),
  };
}
