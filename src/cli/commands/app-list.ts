import type { App } from '../../apps/framework/app.ts';
import { inputName, variablesOf } from '../../apps/framework/inputs.ts';
import { recorded } from '../../apps/framework/record.ts';
import { APPS, findApp } from '../../apps/list.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { isRoot } from '../../host/paths.ts';
import { locate } from '../../target/known.ts';
import { runningTarget } from '../legacy.ts';
import { table } from '../output/text.ts';
import type { Session } from '../session.ts';

const STATES = { installing: 'unfinished', installed: 'installed', removed: 'removed, data kept' };

export async function run(session: Session): Promise<void> {
  const [name] = session.operands;
  if (name) return describeInputs(session, await findApp(name));

  const states = await statesInCluster(session);
  const recipes = [...(states?.keys() ?? [])].filter((each) => !APPS.some((app) => app.name === each));
  const apps = [...APPS, ...recipes.map((each) => ({ name: each, summary: 'From a recipe' }))].map((app) => ({
    name: app.name,
    summary: app.summary,
    state: states && (states.get(app.name) ?? 'not installed'),
  }));
  session.result.apps = apps;
  session.say(
    table(
      apps.map((app) => [app.name, ...(app.state ? [app.state] : []), app.summary]),
      '',
    ),
  );
}

/** The list is of use with no cluster too, and is not worth asking for root. */
async function statesInCluster(session: Session): Promise<Map<string, string> | undefined> {
  session.settings.dryRun = true;
  session.overrides.dryRun = true;
  try {
    if ((await locate(session.settings))?.type === 'k3s' && !isRoot()) {
      session.note('Run it as root to see which are installed on k3s.');
      return undefined;
    }
    const receipt = await (await runningTarget(session)).cluster.receipt();
    return new Map(recorded(receipt, 'app').map(({ name, state }) => [name, STATES[state]]));
  } catch (error) {
    if (!(error instanceof SlipwayError) || session.overrides.kubeconfig || session.overrides.context) throw error;
    session.note(`Which are installed is not shown. ${error.message}`);
    return undefined;
  }
}

function describeInputs(session: Session, app: App): void {
  const inputs = Object.entries(app.inputs).map(([key, input]) => ({
    name: inputName(key),
    help: input.help,
    required: !!input.required,
    secret: !!input.secret,
    default: input.default,
    variables: variablesOf(app.name, key, input),
  }));
  session.result.app = { name: app.name, summary: app.summary, inputs };
  const rows = inputs.map((input) => {
    const notes = [
      input.required && 'required',
      input.default !== undefined && `default: ${input.default}`,
      input.secret && `secret: ${input.variables[0]} or ${input.name}-file`,
    ].filter(Boolean);
    return [input.name, notes.length > 0 ? `${input.help} (${notes.join('; ')})` : input.help];
  });
  session.say(`${app.name}: ${app.summary}\n\n${table(rows)}`);
}
