import { basename } from 'node:path';
import { suggest } from '../../settings/input.ts';
import { plainName } from '../../settings/setting.ts';
import { ACTION_KINDS, type Recipe, type RecipeStep } from './schema.ts';
import { type Complain, type Path, placeholdersIn } from './substitute.ts';

/** Each of these actions must have exactly one of the listed fields. */
const ALTERNATIVES = {
  check: ['program', 'crd'],
  apply: ['objects', 'file', 'url'],
  wait: ['rollout', 'condition', 'field', 'log'],
} as const;
const TAKE_SECRETS = /^(helm\.values|http\.(headers|body)|exec\.(env|input))\b/;

/** Checks the rules that the schema cannot express. */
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
    if (step.apply?.sha256 && !step.apply.url) throw complain([...at, 'apply', 'sha256'], 'can only be used with url.');
    if (step.apply?.images && step.apply.objects)
      throw complain([...at, 'apply', 'images'], 'can only be used with file or url.');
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
    if (inKey) throw complain(at, 'has an input in a key. Inputs can only be used in values.');
    if (!input)
      throw complain(
        at,
        `contains ${written.split('\n')[0]}, which is not a valid placeholder.`,
        `Write \${{ name }}, or $\${{ for the text itself.`,
      );
    requireInput(input, at);
    if (inputs[input]?.secret && !takesSecrets(steps, at)) {
      throw complain(
        at,
        `would show the secret input ${input}.`,
        "A secret can only be used in a Secret's stringData, Helm values, an HTTP header or body, and a command's env or input.",
      );
    }
  }
}

function requireOne(holder: object, fields: readonly string[], at: Path, complain: Complain): void {
  const present = fields.filter((field) => field in holder);
  if (present.length === 0) throw complain(at, `needs one of ${fields.join(', ')}.`);
  if (present.length > 1)
    throw complain(
      [...at, present[1] ?? ''],
      `cannot be combined with ${present[0]}.`,
      'Use a separate step for each.',
    );
}

function takesSecrets(steps: RecipeStep[], [section, index, ...rest]: Path): boolean {
  if (section !== 'steps') return false;
  const [, object] = /^apply\.objects\.(\d+)\.stringData\./.exec(rest.join('.')) ?? [];
  return object
    ? steps[Number(index)]?.apply?.objects?.[Number(object)]?.kind === 'Secret'
    : TAKE_SECRETS.test(rest.join('.'));
}

// These patterns find where common commands treat an argument as code, or as the name of another command.

const SHELL = /^(ba|da|a|k|z|fi|t?c)?sh$/;
const INTERPRETER = /^((python|pypy|perl|ruby|php|lua)[\d.]*|node(js)?|bun|[gmn]?awk|sed|pwsh|tclsh|expect)$/;
/** Each of these runs the command that follows its own options. */
const WRAPPER = /^(env|sudo|doas|nohup|timeout|nice|ionice|xargs|time|setsid|stdbuf|busybox|nsenter|systemd-run)$/;
/** Each of these may pass any of its arguments, or its standard input, to a shell. */
const RELAY = /^(su|runuser|sg|ssh|watch|script|flock|chroot|parallel)$/;
const CODE_OPTION = /^(-[a-z]*[ceEpr]|--(eval|print|expression))$/;
const BY_VARIABLE = 'Pass it in env, and read that variable in the script.';

const holdsInput = (text: unknown): boolean => placeholdersIn(text).length > 0;

/** Rejects an input that a known command would run as code. */
function keepOutOfCode({ command, input }: NonNullable<RecipeStep['exec']>, at: Path, complain: Complain): void {
  const words = command.map(String);
  const names = words.map((word) => basename(word));
  const firstInput = (after: number): number => words.findIndex((word, index) => index > after && holdsInput(word));
  const programs = new Set([0]);
  // The word after a shell's script is its $0, which is `sh` by convention.
  let label = -1;
  names.forEach((name, index) => {
    if (index === label) return;
    // Shells and interpreters are recognised at any position, for example after `docker exec`.
    const isEvident = SHELL.test(name) || (INTERPRETER.test(name) && /^-[ce]$/.test(words[index + 1] ?? ''));
    if (!programs.has(index) && !isEvident && words[index - 1] !== '--') return;
    const first = firstInput(index);
    const isProgram = programs.has(index) && holdsInput(words[index]);
    if (isProgram || WRAPPER.test(name)) {
      const program = isProgram ? index : wrappedBy(names, words, index);
      if (isProgram || (first >= 0 && first <= program)) {
        const place = [...at, 'command', isProgram ? index : first];
        throw complain(
          place,
          'takes the command name from an input.',
          'Write the command name literally, and set variables in env.',
        );
      }
      programs.add(program);
      return;
    }
    if (![SHELL, INTERPRETER, RELAY].some((kind) => kind.test(name))) return;
    const script = RELAY.test(name) ? words.length : scriptOf(words, index, SHELL.test(name));
    if (SHELL.test(name) && /^-\w*c$/.test(words[script - 1] ?? '')) label = script + 1;
    const problem = `puts an input into a ${INTERPRETER.test(name) ? name : 'shell'} script.`;
    if (first >= 0 && first <= script) throw complain([...at, 'command', first], problem, BY_VARIABLE);
    const fromInput = SHELL.test(name) ? /^-([a-z]*s[a-z]*)?$/ : /^-$/;
    const readsInput = script === words.length || words.slice(index, script).some((word) => fromInput.test(word));
    if (readsInput && holdsInput(input)) throw complain([...at, 'input'], problem, BY_VARIABLE);
  });
}

/**
 * The index of the command that a wrapper runs. A word after an option may be its value, unless it is a known command.
 */
function wrappedBy(names: string[], words: string[], wrapper: number): number {
  const found = words.findIndex((word, index) => {
    if (index <= wrapper || /^(-|\d|\w+=)/.test(word)) return false;
    const isKnown = [SHELL, INTERPRETER, WRAPPER, RELAY].some((kind) => kind.test(names[index] ?? ''));
    return isKnown || !/^--?[\w][\w-]*$/.test(words[index - 1] ?? '');
  });
  return found < 0 ? words.length : found;
}

/** The index of the last word that is the script or its file name. Later words are the script's arguments. */
function scriptOf(words: string[], program: number, isShell: boolean): number {
  const takesValue = isShell ? /^[-+]\w*o$/i : /^(-[vFWXI]|--require|--import)$/;
  const found = words.findIndex(
    (word, index) =>
      index > program &&
      !/^[-+]/.test(word) &&
      !takesValue.test(words[index - 1] ?? '') &&
      (isShell || !CODE_OPTION.test(words[index - 1] ?? '') || !/^-(?!-$)/.test(words[index + 1] ?? '')),
  );
  return found < 0 ? words.length : found;
}
