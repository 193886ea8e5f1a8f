import { CommanderError, Option, Command as Parser } from 'commander';
import { usageError } from '../engine/errors.ts';
import { VERSION } from '../engine/version.ts';
import { suggest } from '../settings/input.ts';
import { parseSetting } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { keysOf, SETTINGS, type SettingKey, TOPICS } from '../settings/table.ts';
import { type Command, DEFAULT_COMMAND, settingsOf } from './command.ts';
import { COMMANDS, COMMANDS_BY_TASK } from './commands.ts';
import { ABOUT, COMMON_TASKS, MORE_HELP } from './help.ts';

const BEFORE_THE_COMMAND = ['--json', '--verbose', '--quiet', '-q', '--dry-run', '--yes', '-y'];
/** These flags may come before any command, or directly after `kubectl` or `helm`. */
const PICKS_A_CLUSTER = /^--(name|cluster-type)(=|$)/;
/** A group that is not named here has one subcommand, and shows its summary. */
const GROUPS: Record<string, string> = {
  token: 'List or revoke join tokens',
  fleet: 'Create or reset a k3s cluster of many hosts, over SSH',
  image: 'Load images into nodes',
  bundle: 'Create or inspect a bundle for offline hosts',
  data: 'List or delete kept data',
  app: 'List, install, render or uninstall apps',
};

/** Help with more flags than this is grouped by topic. */
const FLAGS_IN_ONE_LIST = 30;
const GENERAL = 'Options';

interface Invocation {
  command: Command;
  operands: string[];
  flags: Partial<Record<SettingKey, string | string[] | boolean>>;
}

const badUsage = (message: string, fix: string): Error => usageError('bad-usage', message, fix);

/** Returns the requested command, or the text to print for --help and --version. */
export function parseArguments(argv: string[]): Invocation | string {
  let printed = '';
  let invocation: Invocation | undefined;
  const program = new Parser('slipway')
    .description(ABOUT)
    .version(VERSION, '-V, --version', "Print Slipway's version")
    .helpOption('-h, --help', 'Show help')
    .addHelpText('after', `\n${COMMON_TASKS}${MORE_HELP}`)
    // Commander does not wrap a description that has fewer than 40 columns, which a long flag leaves at 80.
    .configureHelp({ minWidthToWrap: 20 })
    .enablePositionalOptions()
    .exitOverride()
    .configureOutput({
      writeOut: (text) => {
        printed += text;
      },
      writeErr: () => {},
    });

  const { own, passed } = splitArguments(argv);
  const words = plainWords(own);
  // All commands share one object, since in `backup --json list` the flag is read before the subcommand is known.
  const flags: Invocation['flags'] = {};
  for (const [task, commands] of Object.entries(COMMANDS_BY_TASK)) {
    program.commandsGroup(`${task}:`);
    for (const command of commands) {
      const parser = addCommand(program, command);
      // Options cost start-up time, so only the command that is named gets them.
      if (!words.includes(parser.name()) && !command.aliases?.some((alias) => words.includes(alias))) continue;
      addOptions(parser, command, words, flags);
      parser.action(() => {
        invocation = { command, operands: passed ?? parser.args, flags };
      });
    }
  }
  program.helpCommand('help [command]', 'Show help for a command');
  try {
    program.parse(words, { from: 'user' });
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
    if (error.exitCode !== 0) throw inOwnWords(error, words);
  }
  if (invocation) refuseFlagsOfParent(invocation);
  return invocation ?? printed;
}

/** In `backup --force list`, the parser would accept for `backup list` a flag that only `backup` has. */
function refuseFlagsOfParent({ command, flags }: Invocation): void {
  const key = keysOf(SETTINGS).find((each) => each in flags && !settingsOf(command).includes(each));
  if (key)
    throw badUsage(`Unknown option '--${nameOf(key, SETTINGS[key])}'.`, `See \`slipway ${command.name} --help\`.`);
}

/** The index of the first word, from `start` on, that is neither one of these flags nor its value. */
function afterFlags(words: string[], start: number, isSkipped: (flag: string) => boolean): number {
  const word = words[start] ?? '';
  if (!word.startsWith('-') || !isSkipped(word)) return start;
  const key = settingOfFlag(word.slice(2));
  return afterFlags(words, start + (key && SETTINGS[key].value ? 2 : 1), isSkipped);
}

/** Separates the arguments for kubectl or Helm, before they could be normalised or refused. */
function splitArguments(argv: string[]): { own: string[]; passed?: string[] } {
  const at = afterFlags(argv, 0, () => true);
  const command = COMMANDS.find(({ name, passesArguments }) => passesArguments && name === argv[at]);
  if (!command) return { own: argv };
  const end = afterFlags(argv, at + 1, (flag) => PICKS_A_CLUSTER.test(flag));
  return { own: [command.name, ...argv.slice(0, at), ...argv.slice(at + 1, end)], passed: argv.slice(end) };
}

function addCommand(program: Parser, command: Command): Parser {
  const { name, aliases = [], summary, operands, internal, passesArguments } = command;
  const [first = '', second] = name.split(' ');
  let parent = program;
  if (second) {
    parent =
      program.commands.find((group) => group.name() === first) ??
      program.command(first).description(GROUPS[first] ?? summary);
  }
  const parser = parent
    .command(second ?? first, { hidden: internal })
    .description(summary)
    .aliases(aliases);
  if (passesArguments) {
    const example = `slipway --name dev ${name} ${name === 'helm' ? 'list' : 'get pods'} -A`;
    parser.addHelpText(
      'after',
      `\nPut these options before "${name}". All later arguments are passed to ${name}:\n  ${example}`,
    );
  }
  return operands ? parser.arguments(operands) : parser;
}

function addOptions(parser: Parser, command: Command, words: string[], flags: Invocation['flags']): void {
  const keys = settingsOf(command).filter((key) => SETTINGS[key].flag !== false);
  const byTopic = keys.length > FLAGS_IN_ONE_LIST;
  // Topics are listed in the order of their first flags, and the general ones belong last.
  if (byTopic) keys.sort((a, b) => Number(topicOf(a) === GENERAL) - Number(topicOf(b) === GENERAL));
  for (const key of keys) {
    const setting = SETTINGS[key];
    if (byTopic) parser.optionsGroup(`${topicOf(key)}:`);
    const name = nameOf(key, setting);
    const otherwise = setting.otherwise && inSentence(setting.otherwise);
    const usual = setting.value ? (setting.default ?? otherwise) : otherwise;
    const notes = [usual && `default: ${usual}`, setting.variables?.[0] && `env: ${setting.variables[0]}`].filter(
      Boolean,
    );
    const help = notes.length > 0 ? `${setting.help} (${notes.join('; ')})` : setting.help;
    const short = setting.short ? `-${setting.short}, ` : '';
    const isOnByDefault = !setting.value && setting.default === true;

    parser.addOption(
      new Option(`${short}--${name}${setting.value ? ` <${setting.value}>` : ''}`, help).hideHelp(isOnByDefault),
    );
    parser.on(`option:${name}`, (value?: string) => {
      // An empty variable before --dry-run must not turn a dry run into a real one.
      if (value && /^-(-|[a-z]$)/i.test(value) && !words.includes(`--${name}=${value}`)) {
        throw badUsage(
          `--${name} has no value: a flag follows it.`,
          `Write --${name} ${setting.value?.toUpperCase()}.`,
        );
      }
      flags[key] = setting.repeats ? [...((flags[key] as string[] | undefined) ?? []), value ?? ''] : (value ?? true);
    });
    if (setting.value) continue;
    const opposite = `Do not ${inSentence(setting.help)}`;
    parser.addOption(new Option(`--no-${name}`, opposite).hideHelp(setting.default === false));
    parser.on(`option:no-${name}`, () => {
      flags[key] = false;
    });
  }
}

function topicOf(key: SettingKey): string {
  return Object.entries(TOPICS).find(([, groups]) => groups.some((group) => key in group))?.[0] ?? GENERAL;
}

/** Adapts a phrase of the settings table, which is written for a table cell in Markdown. */
function inSentence(phrase: string): string {
  return phrase.replace(/^[A-Z](?![A-Z])/, (letter) => letter.toLowerCase()).replaceAll('`', '');
}

/** Normalises the ways in which people type a command line. */
function plainWords(argv: string[]): string[] {
  // A script saved on Windows leaves a carriage return on the last word of each line.
  const words = argv.filter((word) => word !== '\r').map((word) => word.replace(/\r$/, ''));
  for (const word of words) refuseOddDashes(word);
  return withCommandFirst(words.map(withoutSwitchValue));
}

/** Converts the parser's error to a Slipway error. */
function inOwnWords(error: CommanderError, [command = '', ...rest]: string[]): Error {
  const help = `See \`slipway ${command} --help\`.`;
  if (error.code === 'commander.help') return badUsage(`slipway ${command} needs a subcommand.`, help);
  if (/'--(join-)?token[='\s]/.test(error.message)) {
    const fix = 'Set PIPEOPS_TOKEN or K3S_TOKEN, or pass --token-file or --join-token-file.';
    return badUsage('A token cannot be passed as a flag, since other users can read command lines.', fix);
  }
  const excess = error.code === 'commander.excessArguments' && describeExcess(rest);
  if (excess) return badUsage(excess, help);
  // An unknown flag's value may be a secret.
  const text = error.message
    .replace(/^error: /, '')
    .replace(/('-[\w-]+)=.*'/s, "$1'")
    .replace(/\.?\n\((.*)\)/, '. $1');
  const sentence = `${text.charAt(0).toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? '' : '.'}`;
  return badUsage(sentence, help);
}

function commandNames(): string[] {
  return [...new Set(COMMANDS.flatMap(({ name, aliases = [] }) => [name.split(' ')[0] ?? '', ...aliases]))];
}

function settingOfFlag(name: string): SettingKey | undefined {
  const bare = name.replace(/^no-/, '');
  return keysOf(SETTINGS).find((key) => SETTINGS[key].flag !== false && nameOf(key, SETTINGS[key]) === bare);
}

function switchOf(name: string): SettingKey | undefined {
  const key = settingOfFlag(name);
  return key && !SETTINGS[key].value ? key : undefined;
}

/** `-keep-data` would be read as -k and more, and editors turn two hyphens into a dash. */
function refuseOddDashes(word: string): void {
  const [, dashes, name = ''] = /^([-–—]+)([a-z][\w-]+)(?:=|$)/.exec(word) ?? [];
  if (!dashes || dashes === '--' || !settingOfFlag(name)) return;
  throw badUsage(`${dashes}${name} is not a flag.`, `Write --${name}, with two plain hyphens.`);
}

/** `--monitoring=false`, which kubectl and Helm accept, becomes `--no-monitoring`. */
function withoutSwitchValue(word: string): string {
  const [, no = '', name = '', value = ''] = /^--(no-)?([\w-]+)=(.*)$/s.exec(word) ?? [];
  const key = name && switchOf(name);
  if (!key) return word;
  return parseSetting(key, value, `--${no}${name}`) === !no ? `--${name}` : `--no-${name}`;
}

/** Flags alone mean the default command. Flags that every command accepts may also come before its name. */
function withCommandFirst(words: string[]): string[] {
  const pastTarget = afterFlags(words, 0, (flag) => BEFORE_THE_COMMAND.includes(flag) || PICKS_A_CLUSTER.test(flag));
  const start = commandNames().includes(words[pastTarget] ?? '')
    ? pastTarget
    : afterFlags(words, 0, (flag) => BEFORE_THE_COMMAND.includes(flag));
  const [first, ...rest] = words.slice(start);
  if (first === 'help') return rest[0] && !rest[0].startsWith('-') ? [...withCommandFirst(rest), '--help'] : ['--help'];
  if (first === 'version') return ['--version'];
  if (first && commandNames().includes(first)) return [first, ...rest, ...words.slice(0, start)];
  if (first && ['-h', '--help', '-V', '--version'].includes(first)) return [first];
  // With an empty variable, `slipway --name $NAME stop` would install a cluster named stop.
  const taken = words.find((word, at) => words[at - 1] === '--name' && commandNames().includes(word));
  if (taken && first?.startsWith('-')) {
    const fix = `Write --name NAME ${taken}. For a cluster with that name, write --name=${taken}.`;
    throw badUsage(`--name has no value: the command ${taken} follows it.`, fix);
  }
  if (!first || first.startsWith('-')) return [DEFAULT_COMMAND, ...words];
  // What follows an equals sign may be a secret.
  const [name = ''] = first.split('=');
  if (name !== first && /^[A-Z][A-Z\d_]+$/.test(name))
    throw badUsage(`${name} is a variable, not an argument.`, `Run \`export ${name}=…\` first.`);
  throw badUsage(`There is no command ${name}.${suggest(name, commandNames())}`, 'See `slipway --help`.');
}

/** The extra argument may be a secret, so it is printed only if it is a known word. */
function describeExcess(words: string[]): string | undefined {
  const flag = words.find(
    (word, at) =>
      word.startsWith('--') && switchOf(word.slice(2)) && /^(true|false|yes|no|on|off|0|1)$/i.test(words[at + 1] ?? ''),
  );
  const name = flag?.replace(/^--(no-)?/, '');
  if (name) return `${flag} takes no value. Write --${name} or --no-${name}.`;
  const command = words.find((word) => commandNames().includes(word));
  return command && words[0]?.startsWith('-') ? `The command ${command} must come before the flags.` : undefined;
}
