// Reads a setting, or an app's input, from a variable, a flag or a YAML file.

import { type Values, valueAt } from '../engine/values.ts';
import { readUserFile, unwrap } from './input.ts';
import { path } from './parsers.ts';
import { CORRECT_IT, type Complaint, complaintAbout, parseTyped, type Setting, textsOf } from './setting.ts';
import type { YamlFile } from './yaml-file.ts';

export type Environment = Record<string, string | undefined>;

/** The setting that a flag, variable or key refers to. */
export interface Slot {
  id: string;
  setting: Setting;
  /** The error code for an invalid value. */
  code: string;
  /** Set for a secret that is passed as a file path. It names the file in errors, such as "token file". */
  file?: string;
}

export const isSetIn = (environment: Environment, name: string): boolean => unwrap(environment[name] ?? '') !== '';

export function readVariables({ setting, code }: Slot, environment: Environment): unknown {
  const { variables = [], sharedVariables = [] } = setting;
  for (const name of [...variables, ...sharedVariables].filter((each) => isSetIn(environment, each))) {
    try {
      return parseTyped(setting, [environment[name] ?? ''], complaintAbout(code, name));
    } catch (error) {
      if (variables.includes(name)) throw error;
    }
  }
  return undefined;
}

/** A URL may be the secret itself, and the error for a missing file would print it. */
export function refuseAddressAsFile(text: string, complain: Complaint): void {
  if (/^\W*https?:\/\//i.test(text)) throw complain('must be the path of a file that contains the secret, not a URL.');
}

/** Parses the value of a flag, or of a key in a file. */
export function readWritten({ setting, code, file }: Slot, texts: string[], complain: Complaint): unknown {
  if (!file) return parseTyped(setting, texts, complain);
  refuseAddressAsFile(texts[0] ?? '', complain);
  const where = path(unwrap(texts[0] ?? ''));
  return parseTyped(setting, [readUserFile(where, file)], complaintAbout(code, `The text in the ${file} ${where}`));
}

/** Reads the values at these paths of a YAML file that was parsed with `asText`. The result is keyed by slot id. */
export function readKeys(
  { data, errorAt }: YamlFile,
  places: string[][],
  findSlot: (name: string, complain: Complaint) => Slot,
): Values {
  const values: Values = {};
  for (const at of places) {
    const complain: Complaint = (problem) => errorAt(at, `${at.join('.')} ${problem}`, CORRECT_IT);
    const slot = findSlot(at.join('.'), complain);
    if (slot.id in values) throw complain('is set twice.');
    const texts = textsOf(valueAt(data, ...at), slot.setting, complain);
    if (texts) values[slot.id] = readWritten(slot, texts, complain);
  }
  return values;
}
