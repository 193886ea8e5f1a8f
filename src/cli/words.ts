import type { CommanderError } from 'commander';
import { usageError } from '../engine/errors.ts';
import { suggest } from '../settings/input.ts';
import { parseSetting } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { keysOf, SETTINGS, type SettingKey } from '../settings/table.ts';
import { DEFAULT_COMMAND } from './command.ts';
import { COMMANDS } from './commands.ts';

const BEFORE_THE_COMMAND = ['--json', '--verbose', '--dry-run', '--yes', '-y'];

/** A command line as people type it, in the one form that the parser takes. */
export function plainWords(argv: string[]): string[] {
  // A script saved on Windows leaves a carriage return on the last word of each line.
  const words = argv.filter((word) => word !== '\r').map((word) => word.replace(/\r$/, ''));
  for (const word of words) refuseOddDashes(word);
  return withCommandFirst(words.map(withoutSwitchValue));
}

/** The parser's complaint in Slipway's words. */
export function badUsage(error: CommanderError, [command = '', ...rest]: string[]): Error {
  const help = `See \`slipway ${command} --help\`.`;
  if (error.code === 'commander.help') return usageError('bad-usage', `slipway ${command} needs a subcommand.`, help);
  if (/'--(join-)?token[='\s]/.test(error.message)) {
    const fix = 'Set PIPEOPS_TOKEN or K3S_TOKEN, or give --token-file or --join-token-file.';
    return usageError('bad-usage', 'A token cannot be given as a flag, since other users can read command lines.', fix);
  }
  const excess = error.code === 'commander.excessArguments' && describeExcess(rest);
  if (excess) return usageError('bad-usage', excess, help);
  // An unknown flag's value may be a secret.
  const text = error.message
    .replace(/^error: /, '')
    .replace(/('-[\w-]+)=.*'/s, "$1'")
    .replace(/\.?\n\((.*)\)/, '. $1');
  const sentence = `${text.charAt(0).toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? '' : '.'}`;
  return usageError('bad-usage', sentence, help);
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
  throw usageError('bad-usage', `${dashes}${name} is not a flag.`, `Write --${name}, with two plain hyphens.`);
}

/** `--monitoring=false`, as kubectl and Helm take it, is `--no-monitoring`. */
function withoutSwitchValue(word: string): string {
  const [, no = '', name = '', value = ''] = /^--(no-)?([\w-]+)=(.*)$/s.exec(word) ?? [];
  const key = name && switchOf(name);
  if (!key) return word;
  return parseSetting(key, value, `--${no}${name}`) === !no ? `--${name}` : `--no-${name}`;
}

/** Flags alone mean the default command. Flags that every command takes may also stand before its name. */
function withCommandFirst(words: string[]): string[] {
  const start = words.findIndex((word) => !BEFORE_THE_COMMAND.includes(word));
  const [first, ...rest] = start < 0 ? [] : words.slice(start);
  if (first === 'help') return rest[0] && !rest[0].startsWith('-') ? [...withCommandFirst(rest), '--help'] : ['--help'];
  if (first === 'version') return ['--version'];
  if (first && commandNames().includes(first)) return [first, ...rest, ...words.slice(0, start)];
  if (first && ['-h', '--help', '-V', '--version'].includes(first)) return [first];
  if (!first || first.startsWith('-')) return [DEFAULT_COMMAND, ...words];
  // What follows an equals sign may be a secret.
  const [name = ''] = first.split('=');
  if (name !== first && /^[A-Z][A-Z\d_]+$/.test(name))
    throw usageError('bad-usage', `${name} is a variable, not an argument.`, `Run \`export ${name}=…\` first.`);
  throw usageError(
    'bad-usage',
    `There is no command ${name}.${suggest(name, commandNames())}`,
    'See `slipway --help`.',
  );
}

/** The spare word itself is not repeated unless it is a known one, since it may be a secret. */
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
