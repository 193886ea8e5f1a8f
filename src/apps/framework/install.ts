import { type Finding, fail, pass } from '../../engine/findings.ts';
import { doneIf, type Plan, type Step } from '../../engine/plan.ts';
import { type Values, withoutUnset } from '../../engine/values.ts';
import {
  type App,
  type AppInstallation,
  type AppStep,
  type AppStepContext,
  entriesOfSteps,
  isStep,
  type Prerequisite,
} from './app.ts';
import { withDefaults } from './inputs.ts';
import { keyOf } from './inventory.ts';
import { entriesAhead } from './parts/apply.ts';
import { AppRecord } from './record.ts';
import type { AppDetails, InventoryEntry } from './record-format.ts';
import { type AppRun, runChecks, stepId, toStep } from './steps.ts';
import { removeEntries } from './uninstall.ts';

interface AppPlan {
  findings: Finding[];
  plan: Plan;
  /** The values including defaults, and those that the steps have captured so far. */
  values(): Values;
}

/** The checks and the steps of an install, a rerun or a resumed run. `chosen` comes from `chooseValues`. */
export async function planApp(
  app: App,
  chosen: Values,
  installation: AppInstallation,
  signal: AbortSignal,
): Promise<AppPlan> {
  const { record } = installation;
  let known = chosen;
  const values = (): Values => withDefaults(app.inputs, known);
  const steps = (): AppStep[] => app.parts(values(), 'install').filter(isStep);
  const learn = (more: Values): Promise<void> => {
    known = { ...known, ...withoutUnset(more) };
    return record.remember(app.inputs, known);
  };

  const needed = app.prerequisites?.(values()) ?? [];
  const [findings, shared] = await Promise.all([
    runChecks(app.parts(values(), 'install'), installation, signal),
    Promise.all(needed.map((each) => planPrerequisite(app, each, installation, signal))),
  ]);
  const prerequisites = needed.map(({ name }) => name);
  const remember: AppStep = {
    id: 'remember',
    title: `Remember the inputs of ${app.name}`,
    async inspect(context) {
      record.requireRoom(await entriesAhead(steps(), context), 'Nothing was changed.');
      return doneIf(record.remembers(chosen) && record.holds({ prerequisites }) && record.details.state !== 'removed');
    },
    async apply() {
      await record.remember(app.inputs, chosen);
      await record.update({ prerequisites, parts: steps().map(({ id }) => id), state: 'installing' });
    },
  };
  return {
    values,
    findings: [...shared.map(({ finding }) => finding), ...findings],
    plan: [
      toStep(remember, installation),
      shared.map(({ plan }) => plan),
      installSteps(steps, { ...installation, learn }),
    ],
  };
}

export function missingPrerequisite(app: App, { name, title }: Prerequisite): Finding {
  return fail(
    `${app.name}.prerequisite.${name}`,
    `${app.name} needs ${title}, which the cluster does not have.`,
    'Install it yourself, or pass --with-prerequisites.',
  );
}

async function planPrerequisite(
  app: App,
  prerequisite: Prerequisite,
  { cluster, settings }: AppInstallation,
  signal: AbortSignal,
): Promise<{ finding: Finding; plan?: Plan }> {
  const { name, title, parts } = prerequisite;
  const missing = missingPrerequisite(app, prerequisite);
  const record = await AppRecord.open(cluster, 'prerequisite', name, signal);
  const isPartlyInstalled = record.exists && record.details.state === 'installing';
  if (!isPartlyInstalled && (await prerequisite.isPresent(await cluster.kube(signal)))) {
    return { finding: pass(missing.id, `The cluster has ${title}.`) };
  }
  if (!isPartlyInstalled && !settings.withPrerequisites) return { finding: missing };

  const begun: Partial<AppDetails> = { state: 'installing', parts: parts.map(({ id }) => id) };
  const begin: Step = {
    id: stepId(record, 'remember'),
    title: `Record ${title} as shared`,
    inspect: async () => doneIf(record.holds(begun)),
    apply: () => record.update(begun),
  };
  return {
    finding: pass(missing.id, `Slipway installs ${title} first.`),
    plan: [begin, installSteps(() => parts, { cluster, settings, record })],
  };
}

/** Returns the steps, followed by one that removes objects which an earlier run created and no step lists now. */
function installSteps(steps: () => AppStep[], run: AppRun): Plan {
  const { record } = run;
  const findLeftOver = async (context: AppStepContext): Promise<InventoryEntry[]> => {
    const wanted = new Set((await entriesOfSteps(steps(), context)).map(keyOf));
    return record.details.inventory.filter((entry) => !entry.keep && !wanted.has(keyOf(entry)));
  };
  const finish: AppStep = {
    id: 'finish',
    title: `Record ${record.name}, and remove its obsolete objects`,
    inspect: async (context) => doneIf(record.holds({ state: 'installed' }) && !(await findLeftOver(context))[0]),
    async apply(context) {
      await removeEntries(await findLeftOver(context), run, context);
      await record.update({ state: 'installed', parts: steps().map(({ id }) => id) });
    },
  };
  return [...steps(), finish].map((step) => toStep(step, { ...run, steps }));
}
