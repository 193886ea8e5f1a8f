import { CommanderError, Option, Command as Parser } from 'commander';
import { usageError } from '../engine/errors.ts';
import { VERSION } from '../engine/version.ts';
import { suggest } from '../settings/input.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type SettingKey } from '../settings/table.ts';
import type { Command } from './command.ts';
import { COMMANDS, DEFAULT_COMMAND } from './commands.ts';
import { OUTPUT } from './setting-groups.ts';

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

  const words = withCommandFirst(argv);
  for (const command of COMMANDS) {
    const parser = addCommand(program, command);
    // Options cost start-up time, so only the command that is named gets them.
    if (!words.includes(parser.name()) && !command.aliases?.some((alias) => words.includes(alias))) continue;
    const flags = addOptions(parser, command);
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

/** Flags alone mean the default command. Flags that every command takes may also stand before its name. */
function withCommandFirst(argv: string[]): string[] {
  const names = ['help', ...COMMANDS.flatMap(({ name, aliases = [] }) => [name.split(' ')[0] ?? '', ...aliases])];
  const start = argv.findIndex((word) => !['--json', '--verbose', '--dry-run', '--yes', '-y'].includes(word));
  const first = argv[start];
  if (first && names.includes(first)) return [...argv.slice(start), ...argv.slice(0, start)];
  if (first && ['-h', '--help', '-V', '--version'].includes(first)) return [first];
  if (!first || first.startsWith('-')) return [DEFAULT_COMMAND, ...argv];
  throw usageError('bad-usage', `There is no command ${first}.${suggest(first, names)}`, 'See `slipway --help`.');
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

function addOptions(parser: Parser, command: Command): Invocation['flags'] {
  const flags: Invocation['flags'] = {};
  for (const key of settingsOf(command)) {
    const setting = SETTINGS[key];
    if (setting.flag === false) continue;
    const name = nameOf(key, setting);
    const usual = setting.value ? (setting.default ?? setting.otherwise) : setting.otherwise;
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
      flags[key] = setting.repeats ? [...((flags[key] as string[] | undefined) ?? []), value ?? ''] : (value ?? true);
    });
    if (setting.value) continue;
    const opposite = `Do not ${setting.help.charAt(0).toLowerCase()}${setting.help.slice(1)}`;
    parser.addOption(new Option(`--no-${name}`, opposite).hideHelp(setting.default === false));
    parser.on(`option:no-${name}`, () => {
      flags[key] = false;
    });
  }
  return flags;
}

function badUsage(error: CommanderError, [command]: string[]): Error {
  const help = `See \`slipway ${command} --help\`.`;
  if (error.code === 'commander.help') return usageError('bad-usage', `slipway ${command} needs a subcommand.`, help);
  if (/'--(join-)?token[='\s]/.test(error.message)) {
    const fix = 'Set PIPEOPS_TOKEN or K3S_TOKEN, or give --token-file or --join-token-file.';
    return usageError('bad-usage', 'A token cannot be given as a flag, since other users can read command lines.', fix);
  }
  // An unknown flag's value may be a secret.
  const text = error.message
    .replace(/^error: /, '')
    .replace(/('--[\w-]+)=.*'/, "$1'")
    .replace(/\.?\n\((.*)\)/, '. $1');
  return usageError(
    'bad-usage',
    `${text.charAt(0).toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? '' : '.'}`,
    help,
  );
}
