import { keysOf, SETTINGS } from '../settings/table.ts';

type Variables = Record<string, string | undefined>;

const variablesWhere = (isSecret: boolean): string[] =>
  keysOf(SETTINGS).flatMap((key) => (!!SETTINGS[key].secret === isSecret && SETTINGS[key].variables) || []);

const secretVariables = new Set(variablesWhere(true));
const plainVariables = new Set(variablesWhere(false));

/** Hides more variables from child processes, such as the vendors' variable names for an app's secrets. */
export function withhold(names: readonly string[]): void {
  for (const name of names) secretVariables.add(name);
}

const cloudNames = new Set<string>();

/**
 * Like `withhold`, but a kubeconfig's credential plugin still gets these variables. The EKS plugin, for example, needs
 * them.
 */
export function withholdCloudVariables(names: readonly string[]): void {
  withhold(names);
  for (const name of names) cloudNames.add(name);
}

export function cloudVariables(): Record<string, string> {
  return Object.fromEntries([...cloudNames].flatMap((name) => (process.env[name] ? [[name, process.env[name]]] : [])));
}

/** This variable passes the names of the ignored variables through sudo. */
export const IGNORED_K3S_VARIABLES = 'SLIPWAY_IGNORED_K3S_VARIABLES';

/** The variables of k3s and its install script that were set for this run and are not Slipway settings. */
export function ignoredK3sVariables(): string[] {
  const names = Object.keys(process.env).filter((name) => process.env[name]);
  return [...new Set([...names, ...(process.env[IGNORED_K3S_VARIABLES]?.split(',') ?? [])])]
    .filter((name) => /^(INSTALL_)?K3S_\w+$/.test(name) && !plainVariables.has(name) && !secretVariables.has(name))
    .sort();
}

/** A SLIPWAY_ variable that is not a plain setting may be the secret input of an app that this run has not loaded. */
function withheldVariables(): string[] {
  const ignored = ignoredK3sVariables();
  return Object.keys(process.env).filter(
    (name) =>
      secretVariables.has(name) ||
      ignored.includes(name) ||
      name.startsWith('RESTIC_') ||
      (name.startsWith('SLIPWAY_') && !plainVariables.has(name)),
  );
}

/**
 * This process's environment without its secrets. `added` can pass a secret deliberately, and undefined removes a
 * variable.
 */
export function childEnvironment(added: Variables = {}): Variables {
  return { ...process.env, ...Object.fromEntries(withheldVariables().map((name) => [name, undefined])), ...added };
}
