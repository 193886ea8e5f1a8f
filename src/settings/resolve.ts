import { usageError } from '../engine/errors.ts';
import type { ReceiptData } from '../engine/receipt-format.ts';
import { type Overrides, settingNamed, suggestSetting } from './overrides.ts';
import { keysOf, SETTINGS, type SettingKey, type Settings } from './table.ts';

export type Remembered = ReceiptData['settings'];

/** What was given, then what earlier runs used, then the default. */
export function resolveSettings(given: Overrides = {}, remembered: Remembered | Overrides = {}): Settings {
  const forgotten = new Set(given.unset?.map(forgettable));
  const recalled = (key: SettingKey): unknown =>
    SETTINGS[key].remember && !forgotten.has(key) ? remembered[key] : undefined;
  const fallback = (key: SettingKey): unknown => SETTINGS[key].default ?? (SETTINGS[key].repeats ? [] : undefined);
  const settings = Object.fromEntries(
    keysOf(SETTINGS).map((key) => [key, given[key] ?? recalled(key) ?? fallback(key)]),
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
    throw usageError(
      'bad-setting',
      `USE_EXISTING_CLUSTER is true, but the cluster type is ${clusterType}.`,
      'Give only one of the two.',
    );
  }
  return clusterType === 'auto' && !autoDetect ? 'k3s' : clusterType;
}

function forgettable(name: string): SettingKey {
  const key = settingNamed(name);
  if (key && SETTINGS[key].remember) return key;
  throw usageError(
    'bad-setting',
    `--unset names ${JSON.stringify(name)}, which is not a remembered setting.${key ? '' : suggestSetting(name)}`,
    'Give the name of its flag, such as --unset mirror.',
  );
}
