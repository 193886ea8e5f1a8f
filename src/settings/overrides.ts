import { usageError } from '../engine/errors.ts';
import { withoutUnset } from '../engine/values.ts';
import { readUserFile, suggest, unwrap } from './input.ts';
import { path } from './parsers.ts';
import { CORRECT_IT, type Complaint, nameOf, parseTyped, plainName, textsOf } from './setting.ts';
import { keysOf, SETTINGS, type SettingKey, type Settings } from './table.ts';

/** What the user said for this run, as opposed to what is remembered or a default. */
export type Overrides = Partial<Settings>;
export type Environment = Record<string, string | undefined>;

/** Flags, then variables, then the config file. Only `keys` are read, so another command's variable does no harm. */
export async function readOverrides(
  keys: SettingKey[],
  flags: Partial<Record<SettingKey, string | string[] | boolean>>,
  environment: Environment,
): Promise<Overrides> {
  const given: Record<string, unknown> = {};
  for (const key of keys) given[key] = fromFlag(key, flags[key]) ?? fromVariables(key, environment);
  if (typeof given.config === 'string') {
    const inFile = await fromConfigFile(given.config);
    for (const key of keys) given[key] ??= inFile[key];
  }
  return withoutUnset(given);
}

/** The setting that a flag name, config key or variable names, however it is cased. */
export function settingNamed(name: string): SettingKey | undefined {
  return keysOf(SETTINGS).find((key) =>
    [nameOf(key, SETTINGS[key]), ...(SETTINGS[key].secret ? [] : (SETTINGS[key].variables ?? []))]
      .map(plainName)
      .includes(plainName(name)),
  );
}

export function suggestSetting(name: string): string {
  const held = keysOf(SETTINGS).find((key) => {
    const { secret, variables = [] } = SETTINGS[key];
    return secret && (variables.includes(name.toUpperCase()) || `${name}-file` === nameOf(key, SETTINGS[key]));
  });
  if (held) return ` Did you mean ${nameOf(held, SETTINGS[held])}?`;
  return suggest(
    name,
    keysOf(SETTINGS).map((key) => nameOf(key, SETTINGS[key])),
  );
}

/** Checks and converts one value, as typed at a prompt, say. `source` names it in the error. */
export function parseSetting<Key extends SettingKey>(key: Key, raw: string, source: string): Settings[Key] {
  return parseTyped(SETTINGS[key], [raw], complaintAbout(source)) as Settings[Key];
}

function complaintAbout(source: string): Complaint {
  return (problem) => usageError('bad-setting', `${source} ${problem}`, CORRECT_IT);
}

function fromFlag(key: SettingKey, raw: string | string[] | boolean | undefined): unknown {
  if (raw === undefined || typeof raw === 'boolean') return raw;
  return parseWritten(key, [raw].flat(), complaintAbout(`--${nameOf(key, SETTINGS[key])}`));
}

function fromVariables(key: SettingKey, environment: Environment): unknown {
  const { variables = [], sharedVariables = [] } = SETTINGS[key];
  for (const name of [...variables, ...sharedVariables]) {
    const raw = environment[name] ?? '';
    try {
      if (unwrap(raw) !== '') return parseTyped(SETTINGS[key], [raw], complaintAbout(name));
    } catch (error) {
      if (variables.includes(name)) throw error;
    }
  }
  return undefined;
}

async function fromConfigFile(file: string): Promise<Record<string, unknown>> {
  const { readYamlMap } = await import('./yaml-file.ts');
  const { data, errorAt } = readYamlMap(file, 'config file', { asText: true });
  const values: Record<string, unknown> = {};
  for (const [name, raw] of Object.entries(data)) {
    const complain: Complaint = (problem) => errorAt([name], `${name} ${problem}`, CORRECT_IT);
    const key = settingNamed(name);
    if (!key) throw complain(`is not a setting.${suggestSetting(name)}`);
    if (key in values) throw complain('is given twice.');
    const texts = textsOf(raw, SETTINGS[key], complain);
    if (texts) values[key] = parseWritten(key, texts, complain);
  }
  return values;
}

/** In a flag or a config file, a secret is the path of a file that holds it. */
function parseWritten(key: SettingKey, texts: string[], complain: Complaint): unknown {
  if (!SETTINGS[key].secret) return parseTyped(SETTINGS[key], texts, complain);
  const file = path(unwrap(texts[0] ?? ''));
  const what = nameOf(key, SETTINGS[key]).replaceAll('-', ' ');
  return parseTyped(SETTINGS[key], [readUserFile(file, what)], complaintAbout(`The text in the ${what} ${file}`));
}
