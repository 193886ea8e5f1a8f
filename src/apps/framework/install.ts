import { type Finding, fail, pass } from '../../engine/findings.ts';
import { doneIf, type Step } from '../../engine/step.ts';
import type { Values } from '../../engine/values.ts';
import type { Cluster } from '../../kube/cluster.ts';
import type { Settings } from '../../settings/table.ts';
import { type App, type AppStep, isStep, type Prerequisite } from './app.ts';
import { withDefaults } from './inputs.ts';
import { entriesAhead } from './parts/apply.ts';
import { AppRecord } from './record.ts';
import type { AppDetails } from './record-format.ts';
import { removeEntries } from './removal.ts';
import { type AppInstallation, findingsOf, inTurn, stepId, toStep } from './steps.ts';

export interface AppPlan {
  findings: Finding[];
  steps: Step[];
  /** The programs that it runs on this machine, by step id. */
  commands: Map<string, string>;
  /** With the defaults, and with what the steps have learnt so far. */
  values(): Values;
}

/** The checks and the steps of an install, a rerun or a resumed run. `chosen` comes from `chooseValues`. */
export async function planApp(
  app: App,
  chosen: Values,
  { cluster, settings, record }: AppInstallation,
  signal: AbortSignal,
): Promise<AppPlan> {
  let known = chosen;
  const values = (): Values => withDefaults(app.inputs, known);
  const learn = (more: Values): Promise<void> => {
    known = { ...known, ...Object.fromEntries(Object.entries(more).filter(([, value]) => value !== undefined)) };
    return record.remember(app.inputs, known);
  };
  const installation = { cluster, settings, record, learn };
  const parts = app.parts(values(), 'install');
  const actions = parts.filter(isStep);
  const current = (action: AppStep) => (): AppStep =>
    app
      .parts(values(), 'install')
      .filter(isStep)
      .find(({ id }) => id === action.id) ?? action;

  const needed = app.prerequisites?.(values()) ?? [];
  const [findings, prerequisites] = await Promise.all([
    findingsOf(parts, installation, signal),
    Promise.all(needed.map((each) => planPrerequisite(app, each, cluster, settings, signal))),
  ]);
  const outline = { prerequisites: needed.map(({ name }) => name), parts: actions.map(({ id }) => id) };
  const remember: Step = {
    id: stepId(record, 'remember'),
    title: `Remember the inputs of ${app.name}`,
    async inspect(context) {
      const ahead = { ...context, ...installation, kube: await cluster.kube(context.signal) };
      record.requireRoom(await entriesAhead(actions, ahead), 'Nothing was changed.');
      return doneIf(
        record.remembers(chosen) &&
          record.holds({ prerequisites: outline.prerequisites }) &&
          record.details.state !== 'removed',
      );
    },
    async apply() {
      await record.remember(app.inputs, chosen);
      await record.update({ ...outline, state: 'installing' });
    },
  };
  return {
    values,
    findings: [...prerequisites.map(({ finding }) => finding), ...findings],
    commands: new Map(actions.flatMap(({ id, command }) => (command ? [[stepId(record, id), command]] : []))),
    steps: inTurn([
      remember,
      ...prerequisites.flatMap(({ steps }) => steps),
      ...actions.map((action) => toStep(action, installation, current(action))),
      finishStep(installation, outline.parts),
    ]),
  };
}

export function missingPrerequisite(app: App, { name, title }: Prerequisite): Finding {
  return fail(
    `${app.name}.prerequisite.${name}`,
    `${app.name} needs ${title}, which the cluster lacks.`,
    'Install it yourself, or give --with-prerequisites.',
  );
}

async function planPrerequisite(
  app: App,
  prerequisite: Prerequisite,
  cluster: Cluster,
  settings: Settings,
  signal: AbortSignal,
): Promise<{ finding: Finding; steps: Step[] }> {
  const { name, title, parts } = prerequisite;
  const missing = missingPrerequisite(app, prerequisite);
  const record = await AppRecord.open(cluster, 'prerequisite', name, signal);
  const isHalfMade = record.exists && record.details.state === 'installing';
  if (!isHalfMade && (await prerequisite.isPresent(await cluster.kube(signal)))) {
    return { finding: pass(missing.id, `The cluster has ${title}.`), steps: [] };
  }
  if (!isHalfMade && !settings.withPrerequisites) return { finding: missing, steps: [] };

  const installation = { cluster, settings, record };
  const order = parts.map(({ id }) => id);
  const begun: Partial<AppDetails> = { state: 'installing', parts: order };
  const begin: Step = {
    id: stepId(record, 'remember'),
    title: `Note ${title} as shared`,
    inspect: async () => doneIf(record.holds(begun)),
    apply: () => record.update(begun),
  };
  return {
    finding: pass(missing.id, `Slipway installs ${title} first.`),
    steps: [begin, ...parts.map((part) => toStep(part, installation)), finishStep(installation, order)],
  };
}

/** Last, since only then is it known what the parts no longer want. */
function finishStep(installation: AppInstallation, order: string[]): Step {
  const { record } = installation;
  return {
    id: stepId(record, 'finish'),
    title: `Record ${record.name}, and remove what it no longer has`,
    inspect: async () => doneIf(record.leftOver.length === 0 && record.holds({ state: 'installed' })),
    async apply(context) {
      await removeEntries(record.leftOver, installation, context);
      await record.update({ state: 'installed', parts: order });
    },
  };
}
