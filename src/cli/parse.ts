import { CommanderError, Option, Command as Parser } from 'commander';
import { usageError } from '../engine/errors.ts';
import { VERSION } from '../engine/version.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type SettingKey } from '../settings/table.ts';
import type { Command } from './command.ts';
import { COMMANDS, DEFAULT_COMMAND } from './commands.ts';
import { OUTPUT } from './setting-groups.ts';
import { badUsage, plainWords } from './words.ts';

export interface Invocation {
  command: Command;
  operands: string[];
  flags: Partial<Record<SettingKey, string | string[] | boolean>>;
}

export function settingsOf(command: Command): SettingKey[] {
  return [...new Set([...command.settings, ...OUTPUT])];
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

function addCommand(program: Parser, { name, aliases = [], summary, operands }: Command): Parser {
  const [first = '', second] = name.split(' ');
  let parent = program;
  if (second) {
    const members = COMMANDS.filter((each) => each.name.startsWith(`${first} `)).map((each) => each.name.split(' ')[1]);
    parent =
      program.commands.find((group) => group.name() === first) ??
      program.command(first).description(members.join(', '));
  }
  const parser = parent
    .command(second ?? first)
    .description(summary)
    .aliases(aliases);
  return operands ? parser.arguments(operands) : parser;
}

function addOptions(parser: Parser, command: Command, words: string[]): Invocation['flags'] {
  const flags: Invocation['flags'] = {};
  for (const key of settingsOf(command)) {
    const setting = SETTINGS[key];
    if (setting.flag === false) continue;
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

/** A phrase of the settings table, which is written for a table cell in Markdown. */
function inSentence(phrase: string): string {
  return phrase.replace(/^[A-Z](?![A-Z])/, (letter) => letter.toLowerCase()).replaceAll('`', '');
}
