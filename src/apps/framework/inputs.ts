import { usageError } from '../../engine/errors.ts';
import type { Values } from '../../engine/values.ts';
import type { Parser } from '../../settings/parsers.ts';
import { CORRECT_IT } from '../../settings/typed.ts';

export interface Input<T = unknown> {
  help: string;
  parser: Parser<T>;
  default?: T;
  required?: true;
  /** Its value is a list. `commas` also splits each value. */
  repeats?: true | 'commas';
  /** Never on a command line, never shown, and remembered only in a Secret. */
  secret?: true;
  /** Given like any other, but remembered in the Secret and not shown: the content of a values file, say. */
  confidential?: true;
  /** Read after SLIPWAY_APP_INPUT. */
  variables?: readonly string[];
}

export type Inputs = Record<string, Input>;

type ValueOf<I extends Input> = I extends { repeats: unknown }
  ? ReturnType<I['parser']>[]
  : I extends { default: unknown } | { required: true }
    ? ReturnType<I['parser']>
    : ReturnType<I['parser']> | undefined;

export type ValuesOf<I extends Inputs> = { -readonly [Key in keyof I]: ValueOf<I[Key]> };

/** An input's name as users write it. */
export function inputName(key: string): string {
  return key.replace(/([a-z0-9])([A-Z])/g, '$1-$2').toLowerCase();
}

export function variablesOf(app: string, key: string, input: Input): [own: string, ...others: string[]] {
  return [`SLIPWAY_${app}_${inputName(key)}`.toUpperCase().replaceAll('-', '_'), ...(input.variables ?? [])];
}

export const isHidden = (input: Input | undefined): boolean => !input || !!input.secret || !!input.confidential;

export function badInput(message: string, fix = CORRECT_IT): Error {
  return usageError('bad-input', message, fix);
}

export function withDefaults(inputs: Inputs, values: Values): Values {
  return Object.fromEntries(
    Object.entries(inputs).map(([key, input]) => [
      key,
      values[key] ?? input.default ?? (input.repeats ? [] : undefined),
    ]),
  );
}

/** Those that may be shown, by the names that users know. */
export function shownValues(inputs: Inputs, values: Values): Values {
  const shown = Object.entries(values).filter(([key, value]) => !isHidden(inputs[key]) && `${value ?? ''}` !== '');
  return Object.fromEntries(shown.map(([key, value]) => [inputName(key), value]));
}
