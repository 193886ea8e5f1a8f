import { usageError } from '../engine/errors.ts';
import type { ReceiptData } from '../engine/receipt-format.ts';
import type { Values } from '../engine/values.ts';
import { suggest } from './input.ts';
import { type Environment, readKeys, readVariables, readWritten, type Slot } from './read.ts';
import { isResettable } from './reset.ts';
import { complaintAbout, defaultOf, isRecalled, nameOf, parseTyped, plainName } from './setting.ts';
import { keysOf, SETTINGS, type SettingKey, type Settings } from './table.ts';

/** What the user said for this run, as opposed to what is remembered or a default. */
export type Overrides = Partial<Settings>;

const CODE = 'bad-setting';

/** `from` is the name of the flag, of the variable or of the file. */
export type SettingSources = Partial<Record<SettingKey, { source: 'flag' | 'variable' | 'file'; from: string }>>;

/**
 * Flags, then variables, then the config file. Only `keys` are read, so another command's variable does no harm.
 * `sources` is filled in.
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
    throw usageError('bad-usage', '--exit-code is for a dry run.', 'Give --dry-run too.');
  return given.resetSettings ? withResets(given, keys) : given;
}

/** --reset-settings is --unset for each setting that this command reads and was not given. */
function withResets(given: Overrides, keys: SettingKey[]): Overrides {
  if (!given.config) {
    const message = '--reset-settings needs a config file, since it resets every setting that is not given.';
    throw usageError('bad-usage', message, 'Give --config FILE. To reset one setting, give --unset NAME.');
  }
  const omitted = [...new Set(keys)].filter((key) => isResettable(key) && given[key] === undefined);
  return { ...given, unset: [...(given.unset ?? []), ...omitted.map((key) => nameOf(key, SETTINGS[key]))] };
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
  const names = keysOf(SETTINGS).map((key) => nameOf(key, SETTINGS[key]));
  return suggest(name, names);
}

/** Checks and converts one value, as typed at a prompt, say. `source` names it in the error. */
export function parseSetting<Key extends SettingKey>(key: Key, raw: string, source: string): Settings[Key] {
  return parseTyped(SETTINGS[key], [raw], complaintAbout(CODE, source)) as Settings[Key];
}

/** In a flag or a config file, a secret is the path of a file that holds it. */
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

/** What was given, then what earlier runs used, then the default. */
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

/** The settings for a host's receipt (all that are remembered) or for the cluster's (those that belong to it). */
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
    throw usageError(CODE, message, 'Give only one of the two.');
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
    'Give the name of its flag, such as --unset mirror.',
  );
}
