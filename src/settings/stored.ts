import * as z from 'zod/mini';
import { isPathName } from '../engine/stored.ts';
import { path } from './parsers.ts';
import { type Setting, typedAs } from './setting.ts';
import { keysOf, SETTINGS, type SettingKey } from './table.ts';

function isValueOf(setting: Setting, value: unknown): boolean {
  if (typeof value === 'string') {
    if (setting.parser === path ? !isPathName(value) : value.includes('\0')) return false;
    if (setting.inForce?.(value)) return true;
  }
  try {
    // A stored value is used as it stands, so it must be what the parser gives, and not merely what it takes.
    return setting.parser(typedAs(setting, value)) === value;
  } catch {
    return false;
  }
}

function fits(setting: Setting, value: unknown): boolean {
  if (!setting.repeats) return isValueOf(setting, value);
  return Array.isArray(value) && value.every((item) => isValueOf(setting, item));
}

/** A field of a stored file that becomes the value of this setting. */
export function storedSetting(key: SettingKey): z.ZodMiniString<string> {
  return z.string().check(z.refine((text) => fits(SETTINGS[key], text)));
}

/** The `settings` of a stored file. A key that only another version knows may hold anything, and is kept. */
export const storedSettings = z
  .record(z.string(), z.json())
  .check(z.refine((stored) => keysOf(SETTINGS).every((key) => !(key in stored) || fits(SETTINGS[key], stored[key]))));
