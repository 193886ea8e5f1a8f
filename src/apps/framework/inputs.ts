import { usageError } from '../../engine/errors.ts';
import { secret } from '../../engine/redact.ts';
import { unwrap } from '../../settings/input.ts';
import { InvalidValue, type Kind } from '../../settings/kinds.ts';

export interface Input<T = unknown> {
  help: string;
  kind: Kind<T>;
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
export type Values = Record<string, unknown>;

type ValueOf<I extends Input> = I extends { repeats: unknown }
  ? ReturnType<I['kind']>[]
  : I extends { default: unknown } | { required: true }
    ? ReturnType<I['kind']>
    : ReturnType<I['kind']> | undefined;

export type ValuesOf<I extends Inputs> = { -readonly [Key in keyof I]: ValueOf<I[Key]> };

export const CORRECT_IT = 'Correct it and run the same command. Nothing was changed.';

/** An input's name as users write it. */
export function inputName(key: string): string {
  return key.replace(/([a-z0-9])([A-Z])/g, '$1-$2').toLowerCase();
}

/** The same for every way of casing and joining its words. */
export function plainName(name: string): string {
  return name.toLowerCase().replace(/[-_\s]/g, '');
}

export function variablesOf(app: string, key: string, input: Input): [own: string, ...others: string[]] {
  return [`SLIPWAY_${app}_${inputName(key)}`.toUpperCase().replaceAll('-', '_'), ...(input.variables ?? [])];
}

export const isHidden = (input: Input | undefined): boolean => !input || !!input.secret || !!input.confidential;

export function badInput(message: string, fix = CORRECT_IT): Error {
  return usageError('bad-input', message, fix);
}

/** Checks and converts what was typed. `complain` gets the end of a sentence. */
export function parseInput(input: Input, texts: string[], complain: (problem: string) => Error): unknown {
  const items = texts.map(unwrap).flatMap((text) => (input.repeats === 'commas' ? text.split(',').map(unwrap) : text));
  const values = items.map((item) => {
    if (item === '') throw complain('is empty.');
    try {
      const value = input.kind(input.secret ? secret(item) : item);
      return input.secret && typeof value === 'string' ? secret(value) : value;
    } catch (error) {
      if (!(error instanceof InvalidValue)) throw error;
      const shown = input.secret ? '' : `is ${JSON.stringify(item)}, but `;
      throw complain(`${shown}${error.message}${/[.?]$/.test(error.message) ? '' : '.'}`);
    }
  });
  return input.repeats ? values : values.at(-1);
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
