import { CommanderError, Option, Command as Parser } from 'commander';
import { usageError } from '../engine/errors.ts';
import { VERSION } from '../engine/version.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type SettingKey, TOPICS } from '../settings/table.ts';
import { type Command, DEFAULT_COMMAND, settingsOf } from './command.ts';
import { COMMANDS } from './commands.ts';
import { badUsage, plainWords } from './words.ts';

const GROUPS: Record<string, string> = {
  token: 'List or revoke join tokens',
  fleet: 'Make or reset a k3s cluster of many hosts, over SSH',
  image: 'Load an image archive into nodes',
  bundle: 'Create or inspect a bundle for offline hosts',
  data: 'List or erase kept data',
  app: 'List, install, render or uninstall apps',
};

/** Help with more flags than this is set out by topic. */
const FLAGS_IN_ONE_LIST = 30;
const GENERAL = 'Options';

export interface Invocation {
  command: Command;
  operands: string[];
  flags: Partial<Record<SettingKey, string | string[] | boolean>>;
}

/** What was asked for, or the text to print when that was help or the version. */
export function parseArguments(argv: string[]): Invocation | string {
  let printed = '';
  let invocation: Invocation | undefined;
  const program = new Parser('slipway')
    .description('Turns this machine into a Kubernetes cluster with the PipeOps agent on it, and takes it all back.')
    .version(VERSION, '-V, --version', "Print Slipway's version")
    .helpOption('-h, --help', 'Show help')
    .helpCommand('help [command]', 'Show help for a command')
    .addHelpText('after', `\nWith no command, slipway runs ${DEFAULT_COMMAND}.`)
    .enablePositionalOptions()
    .exitOverride()
    .configureOutput({
      writeOut: (text) => {
        printed += text;
      },
      writeErr: () => {},
    });

  const words = plainWords(argv);
  for (const command of COMMANDS) {
    const parser = addCommand(program, command);
    // Options cost start-up time, so only the command that is named gets them.
    if (!words.includes(parser.name()) && !command.aliases?.some((alias) => words.includes(alias))) continue;
    const flags = addOptions(parser, command, words);
    parser.action(() => {
      invocation = { command, operands: parser.args, flags };
    });
  }
  try {
    program.parse(words, { from: 'user' });
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
    if (error.exitCode !== 0) throw badUsage(error, words);
  }
  return invocation ?? printed;
}

function addCommand(program: Parser, { name, aliases = [], summary, operands, internal }: Command): Parser {
  const [first = '', second] = name.split(' ');
  let parent = program;
  if (second) {
    parent =
      program.commands.find((group) => group.name() === first) ??
      program.command(first).description(GROUPS[first] ?? '');
  }
  const parser = parent
    .command(second ?? first, { hidden: internal })
    .description(summary)
    .aliases(aliases);
  return operands ? parser.arguments(operands) : parser;
}

function addOptions(parser: Parser, command: Command, words: string[]): Invocation['flags'] {
  const flags: Invocation['flags'] = {};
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
        throw usageError(
          'bad-usage',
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
  return flags;
}

function topicOf(key: SettingKey): string {
  return Object.entries(TOPICS).find(([, groups]) => groups.some((group) => key in group))?.[0] ?? GENERAL;
}

/** A phrase of the settings table, which is written for a table cell in Markdown. */
function inSentence(phrase: string): string {
  return phrase.replace(/^[A-Z](?![A-Z])/, (letter) => letter.toLowerCase()).replaceAll('`', '');
}
