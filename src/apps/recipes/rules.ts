import { suggest } from '../../settings/input.ts';
import { plainName } from '../../settings/typed.ts';
import { keepOutOfCode } from './commands.ts';
import type { Complain } from './inputs.ts';
import { ACTION_KINDS, type Recipe, type RecipeStep } from './schema.ts';
import { type Path, placeholdersIn } from './substitute.ts';

/** Of each of these, a step has exactly one. */
const ALTERNATIVES = {
  check: ['program', 'crd'],
  apply: ['objects', 'file', 'url'],
  wait: ['rollout', 'condition', 'field', 'log'],
} as const;
const TAKE_SECRETS = /^(helm\.values|http\.(headers|body)|exec\.(env|input))\b/;

/** What a schema cannot say. */
export function checkRules(recipe: Recipe, complain: Complain): void {
  const { inputs = {}, steps } = recipe;
  const names = Object.keys(inputs);
  const twin = names.find((name, index) => names.findIndex((each) => plainName(each) === plainName(name)) !== index);
  if (twin) throw complain(['inputs', twin], 'differs from another input only in case or punctuation.');
  const requireInput = (name: string, at: Path): void => {
    if (!names.includes(name)) throw complain(at, `names ${name}, which is not an input.${suggest(name, names)}`);
  };

  const captured = steps.flatMap((step) => Object.keys(step.http?.capture ?? {}));
  steps.forEach((step, index) => {
    const at = ['steps', index];
    requireOne(step, ACTION_KINDS, at, complain);
    for (const [kind, fields] of Object.entries(ALTERNATIVES)) {
      const action = step[kind as keyof typeof ALTERNATIVES];
      if (action) requireOne(action, fields, [...at, kind], complain);
    }
    if (step.kustomize && !step.kustomize.repository !== !step.kustomize.ref) {
      throw complain([...at, 'kustomize'], 'needs repository and ref together.');
    }
    if (step.apply?.sha256 && !step.apply.url) throw complain([...at, 'apply', 'sha256'], 'goes only with url.');
    if (step.apply?.images && step.apply.objects)
      throw complain([...at, 'apply', 'images'], 'goes only with file or url.');
    for (const name of typeof step.when === 'string' ? [step.when] : Object.keys(step.when ?? {})) {
      requireInput(name, [...at, 'when']);
      if (captured.includes(name))
        throw complain([...at, 'when'], `names ${name}, which is not known until a step has run.`);
    }
    for (const name of Object.keys(step.http?.capture ?? {})) {
      requireInput(name, [...at, 'http', 'capture', name]);
      if (inputs[name]?.required || inputs[name]?.default !== undefined) {
        throw complain(['inputs', name], 'is captured by a step, so it cannot be required or have a default.');
      }
    }
    if (step.exec) keepOutOfCode(step.exec, [...at, 'exec'], complain);
  });

  for (const { input, written, at, inKey } of placeholdersIn({ steps, notes: recipe.notes })) {
    if (inKey) throw complain(at, 'has an input in a key. Inputs are only ever values.');
    if (!input)
      throw complain(
        at,
        `holds ${written.split('\n')[0]}, which is no placeholder.`,
        `Write \${{ name }}, or $\${{ for the text itself.`,
      );
    requireInput(input, at);
    if (inputs[input]?.secret && !takesSecrets(steps, at)) {
      throw complain(
        at,
        `would show the secret input ${input}.`,
        "A secret may go in a Secret's stringData, Helm values, an HTTP header or body, and a command's env or input.",
      );
    }
  }
}

function requireOne(holder: object, fields: readonly string[], at: Path, complain: Complain): void {
  const present = fields.filter((field) => field in holder);
  if (present.length === 0) throw complain(at, `needs one of ${fields.join(', ')}.`);
  if (present.length > 1)
    throw complain([...at, present[1] ?? ''], `cannot stand beside ${present[0]}.`, 'Make a step of each.');
}

function takesSecrets(steps: RecipeStep[], [section, index, ...rest]: Path): boolean {
  if (section !== 'steps') return false;
  const [, object] = /^apply\.objects\.(\d+)\.stringData\./.exec(rest.join('.')) ?? [];
  return object
    ? steps[Number(index)]?.apply?.objects?.[Number(object)]?.kind === 'Secret'
    : TAKE_SECRETS.test(rest.join('.'));
}
