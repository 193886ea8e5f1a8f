import { keysOf, SETTINGS } from '../settings/table.ts';

type Variables = Record<string, string | undefined>;

const variablesWhere = (isSecret: boolean): string[] =>
  keysOf(SETTINGS).flatMap((key) => (!!SETTINGS[key].secret === isSecret && SETTINGS[key].variables) || []);

const secretVariables = new Set(variablesWhere(true));
const plainVariables = new Set(variablesWhere(false));

/** Keeps further variables from children, such as the vendors' own names for an app's secrets. */
export function withhold(names: readonly string[]): void {
  for (const name of names) secretVariables.add(name);
}

/** A SLIPWAY_ variable that is not a plain setting may be the secret input of an app that this run has not loaded. */
export function withheldVariables(): string[] {
  return Object.keys(process.env).filter(
    (name) => secretVariables.has(name) || (name.startsWith('SLIPWAY_') && !plainVariables.has(name)),
  );
}

/** This process's environment without its secrets. `added` may pass one on purpose; undefined removes a variable. */
export function childEnvironment(added: Variables = {}): Variables {
  return { ...process.env, ...Object.fromEntries(withheldVariables().map((name) => [name, undefined])), ...added };
}
