// Where the common programs take an argument for code, or for the name of another program.
import { basename } from 'node:path';
import type { Complain } from './inputs.ts';
import type { RecipeStep } from './schema.ts';
import { type Path, placeholdersIn } from './substitute.ts';

const SHELL = /^(ba|da|a|k|z|fi|t?c)?sh$/;
const INTERPRETER = /^((python|pypy|perl|ruby|php|lua)[\d.]*|node(js)?|bun|[gmn]?awk|sed|pwsh|tclsh|expect)$/;
/** Each runs the program that follows its own options. */
const WRAPPER = /^(env|sudo|doas|nohup|timeout|nice|ionice|xargs|time|setsid|stdbuf|busybox|nsenter|systemd-run)$/;
/** Each may hand any of its arguments, or its standard input, to a shell. */
const RELAY = /^(su|runuser|sg|ssh|watch|script|flock|chroot|parallel)$/;
const CODE_OPTION = /^(-[a-z]*[ceEpr]|--(eval|print|expression))$/;
const BY_VARIABLE = 'Pass it in env, and have the script read that variable.';

const holdsInput = (text: unknown): boolean => placeholdersIn(text).length > 0;

/** Refuses an input that a known program would run. */
export function keepOutOfCode({ command, input }: NonNullable<RecipeStep['exec']>, at: Path, complain: Complain): void {
  const words = command.map(String);
  const names = words.map((word) => basename(word));
  const firstInput = (after: number): number => words.findIndex((word, index) => index > after && holdsInput(word));
  const programs = new Set([0]);
  // The word after a shell's script is its $0, by custom `sh`.
  let label = -1;
  names.forEach((name, index) => {
    if (index === label) return;
    // These are known on sight, wherever they stand: in `docker exec`, say.
    const isEvident = SHELL.test(name) || (INTERPRETER.test(name) && /^-[ce]$/.test(words[index + 1] ?? ''));
    if (!programs.has(index) && !isEvident && words[index - 1] !== '--') return;
    const first = firstInput(index);
    const isProgram = programs.has(index) && holdsInput(words[index]);
    if (isProgram || WRAPPER.test(name)) {
      const program = isProgram ? index : wrappedBy(names, words, index);
      if (isProgram || (first >= 0 && first <= program)) {
        const place = [...at, 'command', isProgram ? index : first];
        throw complain(place, 'takes the program from an input.', 'Name the program itself, and set variables in env.');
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

/** The place of the program that a wrapper runs. A word after an option may be its value, unless it is known. */
function wrappedBy(names: string[], words: string[], wrapper: number): number {
  const found = words.findIndex((word, index) => {
    if (index <= wrapper || /^(-|\d|\w+=)/.test(word)) return false;
    const isKnown = [SHELL, INTERPRETER, WRAPPER, RELAY].some((kind) => kind.test(names[index] ?? ''));
    return isKnown || !/^--?[\w][\w-]*$/.test(words[index - 1] ?? '');
  });
  return found < 0 ? words.length : found;
}

/** The place of the last word that is the script or names it. Later ones are its arguments. */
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
