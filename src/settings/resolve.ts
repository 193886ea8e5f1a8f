import { usageError } from '../engine/errors.ts';
import type { ReceiptData } from '../engine/receipt-format.ts';
import { type Values, withoutUnset } from '../engine/values.ts';
import { suggest } from './input.ts';
import { type Environment, readKeys, readVariables, readWritten, type Slot } from './read.ts';
import { complaintAbout, defaultOf, nameOf, parseTyped, plainName } from './setting.ts';
import { keysOf, SETTINGS, type SettingKey, type Settings } from './table.ts';

/** What the user said for this run, as opposed to what is remembered or a default. */
export type Overrides = Partial<Settings>;

const CODE = 'bad-setting';

/** Flags, then variables, then the config file. Only `keys` are read, so another command's variable does no harm. */
export async function readOverrides(
  keys: SettingKey[],
  flags: Partial<Record<SettingKey, string | string[] | boolean>>,
  environment: Environment,
): Promise<Overrides> {
  const given: Record<string, unknown> = {};
  for (const key of keys) given[key] = fromFlag(key, flags[key]) ?? readVariables(slotOf(key), environment);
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
    SETTINGS[key].remember && !forgotten.has(key) ? remembered[key] : undefined;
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

function forgettable(name: string): SettingKey {
  const key = settingNamed(name);
  if (key && SETTINGS[key].remember) return key;
  throw usageError(
    CODE,
    `--unset names ${JSON.stringify(name)}, which is not a remembered setting.${key ? '' : suggestSetting(name)}`,
    'Give the name of its flag, such as --unset mirror.',
  );
}
