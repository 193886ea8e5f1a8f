import * as parsers from '../../settings/parsers.ts';
import { parseTyped } from '../../settings/setting.ts';
import { type Input, lines } from '../framework/inputs.ts';
import type { RecipeInput } from './schema.ts';
import type { Path } from './substitute.ts';

/** An error about the place in the recipe at `at`, which gives the line. */
export type Complain = (at: Path, problem: string, fix?: string) => Error;

const KINDS: Record<NonNullable<RecipeInput['type']>, parsers.Parser<unknown>> = {
  text: parsers.text,
  lines,
  integer: parsers.integer(0, Number.MAX_SAFE_INTEGER),
  boolean: parsers.boolean,
  url: parsers.url,
  'dns-label': parsers.dnsLabel,
  'dns-name': parsers.dnsName,
  image: parsers.imageName,
};

export function toInput(name: string, declared: RecipeInput, complain: Complain): Input {
  const at = (field: string): Path => ['inputs', name, field];
  const { type = 'text', choices, pattern } = declared;
  let shape: RegExp | undefined;
  try {
    shape = pattern ? new RegExp(`^(?:${pattern})$`) : undefined;
  } catch {
    throw complain(at('pattern'), 'is not a regular expression.');
  }
  const input: Input = {
    help: declared.help ?? name,
    required: declared.required || undefined,
    secret: declared.secret || undefined,
    variables: declared.variables,
    parser(typed) {
      const value = choices ? choices.find((choice) => choice.toLowerCase() === typed.toLowerCase()) : typed;
      if (value === undefined) throw new parsers.InvalidValue(`must be one of ${choices?.join(', ')}`);
      if (shape && !shape.test(value)) throw new parsers.InvalidValue(`must match ${pattern}`);
      return KINDS[type](value);
    },
  };
  if (declared.default === undefined || declared.default === '') return input;
  if (declared.secret) throw complain(at('default'), 'cannot be given for a secret input.');
  // YAML has already turned 1.10 into 1.1, and `no` into false.
  if (typeof declared.default !== 'string' && !['integer', 'boolean'].includes(type)) {
    throw complain(
      at('default'),
      `is read as a ${typeof declared.default}.`,
      'Put it in quotes, or give the input a type.',
    );
  }
  return {
    ...input,
    default: parseTyped(input, [String(declared.default)], (problem) => complain(at('default'), problem)),
  };
}
