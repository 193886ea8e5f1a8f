// Defines a setting and how user input is parsed into its value. Flags, app inputs and fleet files all use this.

import { usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { unwrap } from './input.ts';
import { boolean, duration, InvalidValue, type Parser, path } from './parsers.ts';

export interface Setting<T = unknown> {
  help: string;
  parser: Parser<T>;
  /** The placeholder of its flag's value. Without one the flag is a switch, and `--no-…` turns it off. */
  value?: string;
  /** The flag name, if it is not the setting's key in kebab case. False means that there is no flag. */
  flag?: string | false;
  short?: string;
  /** The first of these variables that is set and not empty is used. */
  variables?: readonly string[];
  /**
   * These are read after `variables`. An invalid value is ignored, because other software also sets these variables.
   */
  sharedVariables?: readonly string[];
  default?: T;
  /** Describes what happens when the setting is not set, if it has no fixed default. */
  otherwise?: string;
  /** The flag can be repeated, and the value is a list. `commas` also splits each value at commas. */
  repeats?: true | 'commas';
  /** The value is never shown or stored. The flag and the config key take the path of a file that contains it. */
  secret?: true;
  /** Later runs reuse the value: runs on this host, or runs against this cluster from any machine. */
  remember?: 'host' | 'cluster';
  /** Later runs read this secret from its Secret in the cluster, until it is unset. No receipt contains it. */
  inSecret?: true;
  /**
   * For a setting that is also read from a running k3s or agent: whether they accept the value. They accept more than
   * `parser`.
   */
  inForce?(text: string): boolean;
}

export const onByDefault = (help: string) => ({ help, parser: boolean, default: true }) as const;
export const offByDefault = (help: string) => ({ help, parser: boolean, default: false }) as const;
export const filePath = (help: string) => ({ help, parser: path, value: 'file' }) as const;
/** For a setting that has no flag. */
export const variableOnly = (name: string) => ({ flag: false, variables: [name] }) as const;

export const isRecalled = ({ remember, inSecret }: Setting): boolean => !!(remember ?? inSecret);

export const anyText = (): boolean => true;

export const defaultOf = (setting: Setting): unknown => setting.default ?? (setting.repeats ? [] : undefined);

type ValueOf<S extends Setting> = S extends { repeats: unknown }
  ? ReturnType<S['parser']>[]
  : S extends { default: unknown } | { required: true }
    ? ReturnType<S['parser']>
    : ReturnType<S['parser']> | undefined;

export type ValuesOf<Table extends Record<string, Setting>> = { [Key in keyof Table]: ValueOf<Table[Key]> };

/** A setting's flag without the dashes, which is also its key in a config file. */
export function nameOf(key: string, setting: Setting): string {
  return setting.flag || key.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
}

/** Creates an error from the end of a sentence, such as "is empty.". */
export type Complaint = (problem: string) => Error;

export const CORRECT_IT = 'Correct it and run the same command. Nothing was changed.';

/** `code` is that of the error, and `source` names the flag, variable or file. */
export function complaintAbout(code: string, source: string): Complaint {
  return (problem) => usageError(code, `${source} ${problem}`, CORRECT_IT);
}

/** Normalizes a name, so that letter case and word separators do not matter. */
export function plainName(name: string): string {
  return name.toLowerCase().replace(/[-_\s]/g, '');
}

/** Whether a value is a YAML null, in a file where every scalar was parsed as a string. */
export function isBlank(raw: unknown): boolean {
  return raw == null || ['', '~', 'null'].includes(raw as string);
}

/** Returns the strings under one key of a YAML file that was parsed with `asText`, or undefined if there are none. */
export function textsOf(
  raw: unknown,
  { repeats }: Pick<Setting, 'repeats'>,
  complain: Complaint,
): string[] | undefined {
  const texts = [raw ?? []].flat();
  if (texts.some((text) => typeof text !== 'string') || (texts.length > 1 && !repeats))
    throw complain('takes one plain value.');
  return texts.every(isBlank) ? undefined : (texts as string[]);
}

/** Says why a value was rejected, as the end of a sentence. Omit `text` for a secret, so that it is not printed. */
export function refusalOf(error: unknown, text?: string): string {
  if (!(error instanceof InvalidValue)) throw error;
  const shown = text === undefined ? '' : `is ${JSON.stringify(text)}, but `;
  return `${shown}${error.message}${/[.?]$/.test(error.message) ? '' : '.'}`;
}

/** One value of a setting, as a user would have typed it. */
export function typedAs({ parser }: Setting, value: unknown): string {
  return parser === duration ? `${value}ms` : `${value}`;
}

/** Validates and converts user input. */
export function parseTyped(
  rule: Pick<Setting, 'parser' | 'repeats' | 'secret'>,
  texts: string[],
  complain: Complaint,
): unknown {
  const items = texts.map(unwrap).flatMap((text) => (rule.repeats === 'commas' ? text.split(',').map(unwrap) : text));
  const values = items.map((item) => {
    if (item === '') throw complain('is empty.');
    try {
      const value = rule.parser(rule.secret ? secret(item) : item);
      return rule.secret && typeof value === 'string' ? secret(value) : value;
    } catch (error) {
      throw complain(refusalOf(error, rule.secret ? undefined : item));
    }
  });
  return rule.repeats ? values : values.at(-1);
}
