import { dirname } from 'node:path';
import type * as z from 'zod';
import type { Values } from '../../engine/values.ts';
import { suggest } from '../../settings/input.ts';
import * as parsers from '../../settings/parsers.ts';
import { parseTyped } from '../../settings/setting.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import { type App, type AppPart, isStep } from '../framework/app.ts';
import { type Input, type Inputs, lines } from '../framework/inputs.ts';
import { PREREQUISITES } from '../prerequisites.ts';
import { callOf, toPart } from './parts.ts';
import { checkRules } from './rules.ts';
import { ACTION_KINDS, jsonSchema, RECIPE, RECIPE_FORMAT, type RecipeInput, type RecipeStep } from './schema.ts';
import { type Complain, fillText, type Path } from './substitute.ts';

/** The framework's own steps. */
const RESERVED_IDS = ['remember', 'finish'];
const NOUNS: Record<string, string> = {
  string: 'a string (quote it if it looks like another type)',
  array: 'a list',
  object: 'a map',
  record: 'a map',
  boolean: 'true or false',
};

/** A user's recipe, as an app like any other. */
export function loadRecipe(file: string, takenNames: string[]): App {
  const { data, errorAt } = readYamlMap(file, 'recipe', { asKubernetes: true });
  const complain: Complain = (at, problem, fix = 'Correct it. docs/apps/recipes.md describes every field.') =>
    errorAt(at, `${describePath(at)} ${problem}`, fix);
  if (typeof data.format === 'number' && data.format > RECIPE_FORMAT) {
    throw complain(['format'], `is ${data.format}, which needs a newer Slipway.`, 'Install the newest Slipway.');
  }
  const { data: recipe, error } = RECIPE.safeParse(data, { reportInput: true });
  if (!recipe) throw complain(...describeIssue(error.issues));
  if (takenNames.includes(recipe.name))
    throw complain(['name'], 'is the name of a built-in app.', 'Choose another name.');
  checkRules(recipe, complain);

  const declared = Object.entries(recipe.inputs ?? {});
  const inputs: Inputs = Object.fromEntries(declared.map(([name, input]) => [name, toInput(name, input, complain)]));
  const ids = idsOf(recipe.steps, complain);
  const steps = recipe.steps.map((step, index) => {
    const within: Complain = (at, problem, fix) => complain(['steps', index, ...at], problem, fix);
    return { step, id: ids[index] ?? '', complain: within, applies: conditionOf(step, inputs, within) };
  });

  const parts = (given: Values): AppPart[] => {
    const active = steps.filter(({ applies }) => applies(given));
    // The plan is built before captured values are known. Each step is filled in again just before it runs.
    const awaited = active
      .flatMap(({ step }) => Object.keys(step.http?.capture ?? {}))
      .filter((key) => given[key] === undefined);
    const standIn = (key: string): string =>
      recipe.inputs?.[key]?.type === 'url' ? 'https://captured.invalid' : 'captured';
    const values = { ...given, ...Object.fromEntries(awaited.map((key) => [key, standIn(key)])) };
    const secrets = Object.keys(inputs).filter((key) => inputs[key]?.secret && values[key] !== undefined);
    const masked = { ...values, ...Object.fromEntries(secrets.map((key) => [key, `<${key}>`])) };
    return active.map(({ step, ...rest }) => {
      const filled = (each: Values): AppPart =>
        toPart(step, { ...rest, directory: dirname(file), inputs, values: each });
      const [part, shown] = [filled(values), step.exec && filled(masked)];
      const command = shown && isStep(shown) ? shown.command : undefined;
      return { ...part, command, call: callOf(step, given) };
    });
  };
  return {
    name: recipe.name,
    summary: recipe.summary ?? `The recipe ${file}`,
    recipe: file,
    inputs,
    parts,
    validate: (values) => void parts(values),
    prerequisites: () => [...new Set(recipe.prerequisites)].map((name) => PREREQUISITES[name]()),
    nextSteps: (values) => (recipe.notes ?? []).map((note) => fillText(note, values)),
  };
}

function idsOf(steps: RecipeStep[], complain: Complain): string[] {
  const kinds = steps.map((step) => ACTION_KINDS.find((kind) => kind in step));
  const ids = steps.map(
    ({ id }, index) =>
      id ?? `${kinds[index]}-${kinds.slice(0, index + 1).filter((kind) => kind === kinds[index]).length}`,
  );
  const taken = ids.findIndex((id, index) => RESERVED_IDS.includes(id) || ids.indexOf(id) !== index);
  if (taken >= 0) throw complain(['steps', taken, 'id'], `is ${ids[taken]}, which is already in use.`);
  return ids;
}

function conditionOf({ when }: RecipeStep, inputs: Inputs, complain: Complain): (values: Values) => boolean {
  if (typeof when === 'string') return (values) => values[when] !== undefined && values[when] !== false;
  const wanted = Object.entries(inputs)
    .filter(([key]) => when && Object.hasOwn(when, key))
    .map(
      ([key, input]) =>
        [key, parseTyped(input, [String(when?.[key])], (problem) => complain(['when', key], problem))] as const,
    );
  return (values) => wanted.every(([key, value]) => (values[key] ?? false) === value);
}

function describePath(at: Path): string {
  const segments = at.map((key) => (typeof key === 'number' ? `[${key}]` : `.${key}`));
  return segments.join('').slice(1) || 'it';
}

/** A misspelt key is reported first, since it also causes an error about the missing correct key. */
function describeIssue(issues: z.core.$ZodIssue[]): [Path, string] {
  const issue = issues.find(({ code }) => code === 'unrecognized_keys') ?? (issues[0] as z.core.$ZodIssue);
  const at = issue.path as Path;
  switch (issue.code) {
    case 'unrecognized_keys': {
      const [key = ''] = issue.keys;
      return [[...at, key], `is not a field.${suggest(key, fieldsAt(at))}`];
    }
    case 'invalid_type':
      return [at, issue.input === undefined ? 'is missing.' : `must be ${NOUNS[issue.expected] ?? 'a whole number'}.`];
    case 'invalid_value':
      if (issue.values[1]) return [at, `must be one of ${issue.values.join(', ')}.`];
      return [at, `must be the number ${String(issue.values[0])}.`];
    case 'too_small':
      return [at, 'is empty.'];
    case 'invalid_key':
      return [at, `${issue.issues[0]?.message}.`];
    case 'invalid_format':
      return [at, `${issue.message}.`];
    default:
      return [at, issue.input === undefined ? 'is missing.' : 'has an invalid type or format.'];
  }
}

function fieldsAt(at: Path): string[] {
  type Schema = { properties?: Record<string, Schema>; items?: Schema; additionalProperties?: Schema };
  const step = (schema: Schema | undefined, key: string | number): Schema | undefined =>
    schema?.properties?.[key] ?? schema?.items ?? schema?.additionalProperties;
  return Object.keys(at.reduce(step, jsonSchema() as Schema)?.properties ?? {});
}

const INPUT_PARSERS: Record<NonNullable<RecipeInput['type']>, parsers.Parser<unknown>> = {
  text: parsers.text,
  lines,
  integer: parsers.integer(0, Number.MAX_SAFE_INTEGER),
  boolean: parsers.boolean,
  url: parsers.url,
  'dns-label': parsers.dnsLabel,
  'dns-name': parsers.dnsName,
  image: parsers.imageName,
};

function toInput(name: string, declared: RecipeInput, complain: Complain): Input {
  const wrong = (field: string, problem: string, fix?: string): Error =>
    complain(['inputs', name, field], problem, fix);
  const { type = 'text', choices, pattern } = declared;
  let shape: RegExp | undefined;
  try {
    shape = pattern ? new RegExp(`^(?:${pattern})$`) : undefined;
  } catch {
    throw wrong('pattern', 'is not a regular expression.');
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
      return INPUT_PARSERS[type](value);
    },
  };
  if (declared.default === undefined || declared.default === '') return input;
  if (declared.secret) throw wrong('default', 'cannot be set for a secret input.');
  // YAML has already turned 1.10 into 1.1, and `no` into false.
  if (typeof declared.default !== 'string' && !['integer', 'boolean'].includes(type)) {
    throw wrong('default', `is read as a ${typeof declared.default}.`, 'Put it in quotes, or give the input a type.');
  }
  return { ...input, default: parseTyped(input, [String(declared.default)], (problem) => wrong('default', problem)) };
}
