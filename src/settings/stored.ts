import * as z from 'zod/mini';
import { type Setting, typedAs } from './setting.ts';
import { keysOf, SETTINGS } from './table.ts';

function isValueOf(setting: Setting, value: unknown): boolean {
  if (typeof value === 'string' && setting.inForce?.(value)) return true;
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

/** The `settings` of a stored file. A key that only another version knows may hold anything, and is kept. */
export const storedSettings = z
  .record(z.string(), z.json())
  .check(z.refine((stored) => keysOf(SETTINGS).every((key) => !(key in stored) || fits(SETTINGS[key], stored[key]))));
