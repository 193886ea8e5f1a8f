// From what a user typed to a value, alike for settings, apps' inputs and fleet files.
import { secret } from '../engine/redact.ts';
import { unwrap } from './input.ts';
import { InvalidValue } from './parsers.ts';
import type { Setting } from './setting.ts';

/** Makes the error from the end of a sentence. */
export type Complaint = (problem: string) => Error;

export const CORRECT_IT = 'Correct it and run the same command. Nothing was changed.';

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
