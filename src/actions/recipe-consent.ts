// A recipe is someone else's code, so it runs a command or sends a variable away only once that is shown and allowed.

import { type AppStep, isStep } from '../apps/framework/app.ts';
import { inputVariables } from '../apps/framework/inputs.ts';
import type { AppRequest } from '../apps/framework/values.ts';
import { valuesToRender } from '../apps/render/references.ts';
import { usageError } from '../engine/errors.ts';
import type { Action, Report } from './action.ts';

/** An app, with those of its steps that this run may carry out. */
export interface RecipeRun extends AppRequest {
  steps: AppStep[];
}

export function sendsVariables(run: RecipeRun): boolean {
  return run.fromEnvironment.some((key) => hostsThatGet(key, run).length > 0);
}

export function recipeConsent(all: RecipeRun[]): Pick<Action, 'overview' | 'consent'> {
  const runs = all.filter(({ app }) => app.recipe);
  const overview = runs.map(describeRecipe);
  const runsCommands = runs.some(({ steps }) => steps.some(({ command }) => command));
  const sends = runs.some(sendsVariables);
  if (!runsCommands && !sends) return { overview };
  const what = [runsCommands && 'those commands may run', sends && 'those variables may be sent'].filter(Boolean);
  const refusal = usageError(
    'commands-not-confirmed',
    `There is no terminal on which to ask whether ${what.join(' and ')}. Nothing was changed.`,
    'Read them, then run the same command with --yes.',
  );
  return { overview, consent: { question: sends ? 'Allow that?' : 'Run them?', destructive: true, refusal } };
}

/** A stage that only asks. A plan is looked at before its question, and a look may already make a recipe's calls. */
export function askFirst(stage: Omit<Action, 'plan' | 'next'>, next: () => Promise<Action | Report>): Action {
  return { ...stage, plan: async () => {}, next };
}

/** For what downloads an app's manifests and charts without installing it: their addresses may hold inputs. */
export async function beforeDownloading(
  requests: AppRequest[],
  next: () => Promise<Action | Report>,
): Promise<Action | Report> {
  const runs: RecipeRun[] = [];
  for (const request of requests.filter(({ app }) => app.recipe)) {
    const { app, given } = request;
    const steps = app.parts(await valuesToRender(app, given), 'render').filter(isStep);
    runs.push({ ...request, steps: steps.filter(({ source }) => typeof source === 'object') });
  }
  return runs.some(sendsVariables) ? askFirst({ target: 'this machine', ...recipeConsent(runs) }, next) : next();
}

function hostsThatGet(key: string, { steps }: RecipeRun): string[] {
  return [...new Set(steps.flatMap(({ call }) => (call?.inputs.includes(key) ? call.host : [])))];
}

function describeRecipe(run: RecipeRun): string | undefined {
  const { app, fromEnvironment, steps } = run;
  // By all its names, since under sudo only Slipway's own is left.
  const variables = Object.entries(app.inputs)
    .filter(([key]) => fromEnvironment.includes(key))
    .map(([key, input]) => {
      const hosts = hostsThatGet(key, run).join(', ');
      return `${inputVariables(app.name, key, input).reverse().join(' or ')}${hosts && `, and sends it to ${hosts}`}`;
    });
  const commands = steps.flatMap(({ command }) => command ?? []);
  if (variables.length + commands.length === 0) return undefined;
  const list = (title: string, items: string[]): string[] =>
    items.length > 0 ? [`The recipe ${app.recipe} ${title}:`, ...items.map(indented)] : [];
  return [
    ...list('reads these variables', variables),
    ...list('calls these hosts', [...new Set(steps.flatMap(({ call }) => call?.host ?? []))]),
    ...list('runs these commands on this machine', commands),
  ].join('\n');
}

/** Escape sequences could hide a part of it. */
function indented(text: string): string {
  const visible = text.replace(/[^\P{C}\n]/gu, (odd) => `\\u{${odd.codePointAt(0)?.toString(16)}}`);
  return `  ${visible.replaceAll('\n', '\n    ')}`;
}
