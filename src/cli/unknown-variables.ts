// A misspelt variable would otherwise be ignored silently, and the run would continue with a default.

import { closest, distance } from 'fastest-levenshtein';
import { type Environment, isSetIn } from '../settings/read.ts';
import { nameOf, plainName } from '../settings/setting.ts';
import { keysOf, SETTINGS } from '../settings/table.ts';

const PREFIX = /^(SLIPWAY|PIPEOPS)_/i;
/** The variables of install.sh, the build and the tests, and those that Slipway sets for its child processes. */
const NOT_SETTINGS =
  /^SLIPWAY_(BIN_DIR|OUTFILE|(TEST|LAB)_\w+|AS_USER|DOLLAR|FLEET_RUN|IGNORED_K3S_VARIABLES|PROGRAM|PROGRESS|REPORTS_MONITORING|RESTIC_VARIABLES|BACKUP_FILES|OFFERED_KEYS|NOT_ON_PATH|PIPED_BACKUP|TIMER|USERS_PATH)$/;

const bare = (name: string): string => plainName(name.replace(PREFIX, ''));

/** Returns a warning for each unknown variable. One of `apps` may be a recipe, whose inputs have variables of their own. */
export async function unknownVariables(environment: Environment, apps: string[]): Promise<string[]> {
  const ofSettings = keysOf(SETTINGS).flatMap((key) => SETTINGS[key].variables ?? []);
  const unknown = Object.keys(environment).filter(
    (name) =>
      /^SLIPWAY_/i.test(name) && isSetIn(environment, name) && !NOT_SETTINGS.test(name) && !ofSettings.includes(name),
  );
  if (unknown.length === 0) return [];

  const [{ APPS, isRecipePath }, { inputVariables }] = await Promise.all([
    import('../apps/list.ts'),
    import('../apps/framework/inputs.ts'),
  ]);
  const ofApps = APPS.flatMap(({ name, inputs }) =>
    Object.entries(inputs).map(([key, input]) => inputVariables(name, key, input)[0]),
  );
  const spellings = new Map([
    ...keysOf(SETTINGS).flatMap((key): [string, string][] => {
      const { variables: [variable] = [], flag } = SETTINGS[key];
      return variable || flag !== false ? [[bare(key), variable ?? `--${nameOf(key, SETTINGS[key])}`]] : [];
    }),
    ...[...ofSettings, ...ofApps, 'SLIPWAY_BIN_DIR'].map((name): [string, string] => [bare(name), name]),
  ]);
  // A recipe may be a pipe, so it is not read here to learn its variables. Only a plain typo is then reported.
  const hasRecipe = apps.some(isRecipePath);
  return unknown.sort().flatMap((name) => {
    const nearest = closest(bare(name), [...spellings.keys()]);
    const isNear = distance(bare(name), nearest) <= (hasRecipe ? 1 : Math.max(1, bare(name).length / 4));
    if (ofApps.includes(name) || (hasRecipe && !isNear)) return [];
    const hint = isNear ? `Did you mean ${spellings.get(nearest)}?` : '`slipway install --help` lists the variables.';
    return `${name} is set, but Slipway does not know that variable and ignores it. ${hint}`;
  });
}
