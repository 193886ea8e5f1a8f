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
    // A stored value is not parsed again, so it must equal the parser's output, and not only be valid input.
    return setting.parser(typedAs(setting, value)) === value;
  } catch {
    return false;
  }
}

function fits(setting: Setting, value: unknown): boolean {
  if (!setting.repeats) return isValueOf(setting, value);
  return Array.isArray(value) && value.every((item) => isValueOf(setting, item));
}

/** The schema for a field of a stored file that is used as the value of this setting. */
export function storedSetting(key: SettingKey): z.ZodMiniString<string> {
  return z.string().check(z.refine((text) => fits(SETTINGS[key], text)));
}

/** The schema for `settings` in a stored file. Keys from other Slipway versions may have any value, and are kept. */
export const storedSettings = z
  .record(z.string(), z.json())
  .check(z.refine((stored) => keysOf(SETTINGS).every((key) => !(key in stored) || fits(SETTINGS[key], stored[key]))));
