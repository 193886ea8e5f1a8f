// A setting, and the way from what a user typed to its value, alike for flags, apps' inputs and fleet files.

import { usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { unwrap } from './input.ts';
import { boolean, duration, InvalidValue, type Parser, path } from './parsers.ts';

export interface Setting<T = unknown> {
  help: string;
  parser: Parser<T>;
  /** The placeholder of its flag's value. Without one the flag is a switch, and `--no-…` turns it off. */
  value?: string;
  /** Its flag, where that is not its own name in kebab case; false for none. */
  flag?: string | false;
  short?: string;
  /** The first of these that is set and not empty counts. */
  variables?: readonly string[];
  /** Read after those, and passed over when their value does not fit, since other software sets them too. */
  sharedVariables?: readonly string[];
  default?: T;
  /** What happens when it is not given, for settings with no fixed default. */
  otherwise?: string;
  /** It may be given many times, and its value is a list. `commas` also splits each value. */
  repeats?: true | 'commas';
  /** Never shown or stored. Its flag and its config key name a file that holds it. */
  secret?: true;
  /** Later runs reuse it: those on this host, or those from any machine on this cluster. */
  remember?: 'host' | 'cluster';
  /** A secret that later runs read back from its Secret in the cluster, until it is unset. No receipt holds it. */
  inSecret?: true;
  /** For one that is also read from a k3s or an agent that runs: what they take, which is more than `parser` does. */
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

/** Makes the error from the end of a sentence. */
export type Complaint = (problem: string) => Error;

export const CORRECT_IT = 'Correct it and run the same command. Nothing was changed.';

/** `code` is that of the error, and `source` names the flag, variable or file. */
export function complaintAbout(code: string, source: string): Complaint {
  return (problem) => usageError(code, `${source} ${problem}`, CORRECT_IT);
}

/** The same for every way of casing and joining its words. */
export function plainName(name: string): string {
  return name.toLowerCase().replace(/[-_\s]/g, '');
}

/** YAML's ways to write nothing, as they read when every scalar is text. */
export function isBlank(raw: unknown): boolean {
  return raw == null || ['', '~', 'null'].includes(raw as string);
}

/** The texts under one key of a YAML file that was read as text; undefined if it has none. */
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

/** Why a value was refused, as the end of a sentence. A secret is not quoted, so give no `text` for one. */
export function refusalOf(error: unknown, text?: string): string {
  if (!(error instanceof InvalidValue)) throw error;
  const shown = text === undefined ? '' : `is ${JSON.stringify(text)}, but `;
  return `${shown}${error.message}${/[.?]$/.test(error.message) ? '' : '.'}`;
}

/** One value of a setting, as a user would have typed it. */
export function typedAs({ parser }: Setting, value: unknown): string {
  return parser === duration ? `${value}ms` : `${value}`;
}

/** Checks and converts what was typed. */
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
