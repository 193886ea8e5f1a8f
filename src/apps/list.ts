import { existsSync } from 'node:fs';
import { usageError } from '../engine/errors.ts';
import { suggest, unwrap } from '../settings/input.ts';
import { path } from '../settings/parsers.ts';
import type { Settings } from '../settings/table.ts';
import { JUMPSTARTER } from './catalog/jumpstarter/jumpstarter.ts';
import { KLEYM } from './catalog/kleym.ts';
import { KUBENEST } from './catalog/kubenest/kubenest.ts';
import { NVKE } from './catalog/nvke/nvke.ts';
import type { App } from './framework/app.ts';
import { type AppRequest, carryVariables, readInputs } from './framework/values.ts';

export const APPS: App[] = [KUBENEST, JUMPSTARTER, KLEYM, NVKE];

export const isRecipePath = (written: string): boolean => /[/\\]|\.(ya?ml|json)$/i.test(unwrap(written));

export function builtInApp(name: string): App | undefined {
  return APPS.find((app) => app.name === unwrap(name).toLowerCase());
}

/** A built-in app by its name, or a recipe by its path. */
export async function findApp(written: string): Promise<App> {
  const app = builtInApp(written);
  if (app) return app;
  const names = APPS.map(({ name }) => name);
  if (isRecipePath(written)) return (await import('./recipes/load.ts')).loadRecipe(path(unwrap(written)), names);
  throw usageError(
    'unknown-app',
    `There is no app ${written}.${suggest(written, names)}`,
    existsSync(written)
      ? `For the recipe in that file, write ./${written}.`
      : `Name ${names.join(', ')} or a recipe file.`,
  );
}

/** Reads and validates everything that needs no cluster. Call this before Slipway switches to root. */
export async function readRequests(names: string[], settings: Settings): Promise<AppRequest[]> {
  const apps = await Promise.all([...new Set(names)].map(findApp));
  const twice = apps.find((app, index) => apps.findIndex(({ name }) => name === app.name) !== index);
  if (twice) throw usageError('bad-usage', `Two of the apps are named ${twice.name}.`, 'Specify each app once.');
  const requests = readInputs(apps, settings, process.env);
  carryVariables(apps, process.env);
  return requests;
}
