import type { App } from '../apps/framework/app.ts';
import { inputName, inputVariables } from '../apps/framework/inputs.ts';
import { recorded } from '../apps/framework/record.ts';
import { APPS, builtInApp, findApp } from '../apps/list.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import { isRoot } from '../host/paths.ts';
import { locate } from '../target/known.ts';
import { findRunningTarget } from '../target/open.ts';
import type { Report } from './action.ts';

const STATES = { installing: 'unfinished', installed: 'installed', removed: 'removed, data kept' };

export async function run(caller: Caller, [name]: string[]): Promise<Report> {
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

/** The list is of use with no cluster too, and is not worth asking for root. */
async function readStates(caller: Caller): Promise<Map<string, string> | undefined> {
  try {
    if ((await locate(caller.settings))?.type === 'k3s' && !isRoot()) {
      caller.note('Run it as root to see which are installed on k3s.');
      return undefined;
    }
    const { cluster } = await findRunningTarget(withoutLocks(caller));
    return new Map(recorded(await cluster.receipt(), 'app').map(({ name, state }) => [name, STATES[state]]));
  } catch (error) {
    if (!(error instanceof SlipwayError) || caller.overrides.kubeconfig || caller.overrides.context) throw error;
    caller.note(`Which are installed is not shown. ${error.message}`);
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
