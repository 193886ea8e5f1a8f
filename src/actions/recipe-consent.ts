// A recipe is third-party code. It may run a command or send a variable to another host only after the user has seen
// and confirmed that.

import { type AppStep, isStep } from '../apps/framework/app.ts';
import { inputVariables } from '../apps/framework/inputs.ts';
import type { AppRequest } from '../apps/framework/values.ts';
import { valuesToRender } from '../apps/render/references.ts';
import { usageError } from '../engine/errors.ts';
import type { Action, Report } from './action.ts';

/** An app, with the steps that this run may execute. */
export interface RecipeRun extends AppRequest {
  steps: AppStep[];
}

export function sendsVariables(run: RecipeRun): boolean {
  return run.fromEnvironment.some((key) => hostsReceiving(key, run).length > 0);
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
    'Review them, then run the same command with --yes.',
  );
  return { overview, consent: { question: sends ? 'Allow that?' : 'Run them?', destructive: true, refusal } };
}

/**
 * A stage that only asks for confirmation. A plan is normally inspected before the prompt, and inspecting a recipe's
 * steps may already send its requests.
 */
export function askFirst(stage: Omit<Action, 'plan' | 'next'>, next: () => Promise<Action | Report>): Action {
  return { ...stage, plan: async () => {}, next };
}

/** For commands that download an app's manifests and charts without installing it. The URLs may contain inputs. */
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

function hostsReceiving(key: string, { steps }: RecipeRun): string[] {
  return [...new Set(steps.flatMap(({ call }) => (call?.inputs.includes(key) ? call.host : [])))];
}

function describeRecipe(run: RecipeRun): string | undefined {
  const { app, fromEnvironment, steps } = run;
  // All names of a variable are listed, because under sudo only Slipway's own name for it is still set.
  const variables = Object.entries(app.inputs)
    .filter(([key]) => fromEnvironment.includes(key))
    .map(([key, input]) => {
      const hosts = hostsReceiving(key, run).join(', ');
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

/** Control characters are escaped, because terminal escape sequences could hide a part of the text. */
function indented(text: string): string {
  const visible = text.replace(/[^\P{C}\n]/gu, (odd) => `\\u{${odd.codePointAt(0)?.toString(16)}}`);
  return `  ${visible.replaceAll('\n', '\n    ')}`;
}
