import { usageError } from '../engine/errors.ts';
import type { ReceiptData } from '../engine/receipt-format.ts';
import type { Values } from '../engine/values.ts';
import { suggest } from './input.ts';
import { type Environment, readKeys, readVariables, readWritten, type Slot } from './read.ts';
import { isResettable } from './reset.ts';
import { complaintAbout, defaultOf, isRecalled, nameOf, parseTyped, plainName } from './setting.ts';
import { keysOf, SETTINGS, type SettingKey, type Settings } from './table.ts';

/** The settings that the user passed for this run, without remembered values or defaults. */
export type Overrides = Partial<Settings>;

const CODE = 'bad-setting';

/** `from` is the name of the flag, of the variable or of the file. */
export type SettingSources = Partial<Record<SettingKey, { source: 'flag' | 'variable' | 'file'; from: string }>>;

/**
 * Flags take precedence over variables, and variables over the config file. Only `keys` are read, so a variable for
 * another command has no effect. The origin of each value is written to `sources`.
 */
export async function readOverrides(
  keys: SettingKey[],
  flags: Partial<Record<SettingKey, string | string[] | boolean>>,
  environment: Environment,
  sources: SettingSources = {},
): Promise<Overrides> {
  const given: Record<string, unknown> = {};
  const take = (key: SettingKey, value: unknown, source: 'flag' | 'variable' | 'file', from: string): void => {
    if (given[key] !== undefined || value === undefined) return;
    given[key] = value;
    sources[key] = { source, from };
  };
  for (const key of keys) {
    const { variables = [], sharedVariables = [] } = SETTINGS[key];
    take(key, fromFlag(key, flags[key]), 'flag', `--${flags[key] === false ? 'no-' : ''}${nameOf(key, SETTINGS[key])}`);
    for (const name of [...variables, ...sharedVariables])
      if (given[key] === undefined)
        take(key, readVariables(slotOf(key), { [name]: environment[name] }), 'variable', name);
  }
  const { config } = given;
  if (typeof config === 'string') {
    const inFile = await fromConfigFile(config);
    for (const key of keys) take(key, inFile[key], 'file', config);
  }
  if (sources.exitCode?.source === 'flag' && given.exitCode && !given.dryRun)
    throw usageError('bad-usage', '--exit-code works only in a dry run.', 'Also pass --dry-run.');
  return given.resetSettings ? withResets(given, keys) : given;
}

/** --reset-settings acts as --unset for each setting that this command reads and that the user did not set. */
function withResets(given: Overrides, keys: SettingKey[]): Overrides {
  if (!given.config) {
    const message = '--reset-settings needs a config file, since it resets every setting that is not set.';
    throw usageError('bad-usage', message, 'Pass --config FILE. To reset one setting, pass --unset NAME.');
  }
  const omitted = [...new Set(keys)].filter((key) => isResettable(key) && given[key] === undefined);
  return { ...given, unset: [...(given.unset ?? []), ...omitted.map((key) => nameOf(key, SETTINGS[key]))] };
}

/** Finds a setting by its flag name, config key or variable name, in any letter case. */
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
  const names = keysOf(SETTINGS).map((key) => nameOf(key, SETTINGS[key]));
  return suggest(name, names);
}

/** Validates and converts one value, such as an answer to a prompt. `source` names the value in the error. */
export function parseSetting<Key extends SettingKey>(key: Key, raw: string, source: string): Settings[Key] {
  return parseTyped(SETTINGS[key], [raw], complaintAbout(CODE, source)) as Settings[Key];
}

/** In a flag or a config file, a secret is passed as the path of a file that contains it. */
function slotOf(key: SettingKey): Slot {
  const setting = SETTINGS[key];
  return { id: key, setting, code: CODE, file: setting.secret && nameOf(key, setting).replaceAll('-', ' ') };
}

function fromFlag(key: SettingKey, raw: string | string[] | boolean | undefined): unknown {
  if (raw === undefined || typeof raw === 'boolean') return raw;
  return readWritten(slotOf(key), [raw].flat(), complaintAbout(CODE, `--${nameOf(key, SETTINGS[key])}`));
}

async function fromConfigFile(path: string): Promise<Values> {
  const file = (await import('./yaml-file.ts')).readYamlMap(path, 'config file', { asText: true });
  const places = Object.keys(file.data).map((name) => [name]);
  return readKeys(file, places, (name, complain) => {
    const key = settingNamed(name);
    if (!key) throw complain(`is not a setting.${suggestSetting(name)}`);
    return slotOf(key);
  });
}

export type Remembered = ReceiptData['settings'];

/** Overrides take precedence over the values of earlier runs, and those take precedence over the defaults. */
export function resolveSettings(given: Overrides = {}, remembered: Remembered | Overrides = {}): Settings {
  const forgotten = new Set(given.unset?.map(forgettable));
  const recalled = (key: SettingKey): unknown =>
    isRecalled(SETTINGS[key]) && !forgotten.has(key) ? remembered[key] : undefined;
  const settings = Object.fromEntries(
    keysOf(SETTINGS).map((key) => [key, given[key] ?? recalled(key) ?? defaultOf(SETTINGS[key])]),
  ) as Settings;
  return {
    ...settings,
    clusterType: clusterTypeOf(settings),
    uninstallCluster: settings.uninstallCluster || settings.uninstallK3s,
  };
}

/**
 * The settings to store: all remembered settings in a host's receipt, or only the cluster's settings in the cluster's
 * receipt.
 */
export function toRemember(settings: Settings, where: 'host' | 'cluster'): Remembered {
  return pick(settings, (key) => (where === 'host' ? !!SETTINGS[key].remember : SETTINGS[key].remember === 'cluster'));
}

/** The settings that may be shown: no secrets, and nothing unset. */
export function toShow(settings: Settings, keys: SettingKey[]): Remembered {
  return pick(settings, (key) => keys.includes(key) && !SETTINGS[key].secret);
}

function pick(settings: Settings, wanted: (key: SettingKey) => boolean): Remembered {
  const isSet = (value: unknown): boolean => value !== undefined && !(Array.isArray(value) && value.length === 0);
  return Object.fromEntries(
    keysOf(SETTINGS)
      .filter((key) => wanted(key) && isSet(settings[key]))
      .map((key) => [key, settings[key]]),
  ) as Remembered;
}

function clusterTypeOf({ clusterType, useExistingCluster, autoDetect }: Settings): Settings['clusterType'] {
  if (useExistingCluster && clusterType === 'auto') return 'existing';
  if (useExistingCluster && clusterType !== 'existing') {
    const message = `USE_EXISTING_CLUSTER is true, but the cluster type is ${clusterType}.`;
    throw usageError(CODE, message, 'Set only one of the two.');
  }
  return clusterType === 'auto' && !autoDetect ? 'k3s' : clusterType;
}

export function isUnset({ unset }: Pick<Settings, 'unset'>, key: SettingKey): boolean {
  return unset.some((name) => forgettable(name) === key);
}

function forgettable(name: string): SettingKey {
  const key = settingNamed(name) ?? settingNamed(`${name}-file`);
  if (key && isRecalled(SETTINGS[key])) return key;
  throw usageError(
    CODE,
    `--unset names ${JSON.stringify(name)}, which is not a remembered setting.${key ? '' : suggestSetting(name)}`,
    'Use the flag name, such as --unset mirror.',
  );
}
