// The two output streams, and the forms of text on them.

import type { NextCommand, Text } from '../actions/action.ts';
import type { SlipwayError } from '../engine/errors.ts';
import type { Finding, Level } from '../engine/findings.ts';
import { maskSecrets, redact } from '../engine/redact.ts';
import { foldCommand, foldProse, layOutTable } from './layout.ts';

type StreamName = 'stdout' | 'stderr';

const STYLES = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33, cyan: 36 } as const;
export type Style = keyof typeof STYLES;

const WIDEST_PROSE = 100;

const pending: Partial<Record<StreamName, Promise<void>>> = {};

/** All output goes through this function, which masks secrets. */
export function write(name: StreamName, text: string): void {
  writeUnredacted(name, maskSecrets(text));
}

/** Only for a secret that the user asked for, such as the token in the join command. */
export function writeUnredacted(name: StreamName, text: string): void {
  // A closed stream, as after a dropped SSH connection, must not stop the run halfway.
  if (!pending[name]) process[name].on('error', () => {});
  pending[name] = new Promise((resolve) => process[name].write(text, () => resolve()));
}

export async function flushOutput(): Promise<void> {
  await Promise.all(Object.values(pending));
}

export function isTerminal(name: StreamName): boolean {
  return !!process[name].isTTY && process.env.TERM !== 'dumb';
}

export function paint(name: StreamName, style: Style, text: string): string {
  return isTerminal(name) && !process.env.NO_COLOR ? `\x1b[${STYLES[style]}m${text}\x1b[0m` : text;
}

/** The width to fold to. Text is folded only on a terminal, so that logs can be searched. */
function widthOf(name: StreamName): number {
  return isTerminal(name) ? Math.min(process[name].columns || 80, WIDEST_PROSE) : Number.POSITIVE_INFINITY;
}

/** Prose that starts at column `indent`, with its later lines indented to that column. */
export function fold(name: StreamName, text: string, indent: number, aside?: string): string {
  const safe = redact(text) + (aside ? ` ${paint(name, 'dim', redact(aside))}` : '');
  return foldProse(safe, indent, widthOf(name));
}

const LEVEL_STYLES: Record<Level, Style> = { pass: 'green', warn: 'yellow', skip: 'dim', fail: 'red' };

export function describeFinding(stream: StreamName, { id, level, message, fix }: Finding): string {
  const label = paint(stream, LEVEL_STYLES[level], level.toUpperCase());
  const line = `${label} ${fold(stream, message, 5, `[${id}]`)}`;
  return fix ? `${line}\n     Fix: ${fold(stream, fix, 10)}` : line;
}

export function describeWarning(id: string, text: string): string {
  return `${paint('stderr', 'yellow', 'Warning:')} ${fold('stderr', text, 9, `[${id}]`)}`;
}

export function describeError({ code, message, evidence, fix }: SlipwayError, logFile: string | undefined): string {
  return [
    `${paint('stderr', 'red', 'Error:')} ${fold('stderr', message, 7, `[${code}]`)}`,
    evidence && ` Seen: ${fold('stderr', evidence, 7)}`,
    ` Next: ${fold('stderr', fix, 7)}`,
    logFile && `  Log: ${logFile}`,
  ]
    .filter(Boolean)
    .join('\n');
}

/** An indented line is a command, unless it starts with a hyphen as an item of a list does. */
function foldLines(stream: StreamName, text: string): string {
  const width = widthOf(stream);
  return text.replace(/^( *)(- )?(.+)/gm, (_, indent: string, bullet = '', rest: string) => {
    const lead = indent + bullet;
    return lead + (indent && !bullet ? foldCommand : foldProse)(rest, lead.length, width);
  });
}

export function describeText(stream: StreamName, text: Exclude<Text, false | undefined>): string {
  if (typeof text === 'string') return foldLines(stream, redact(text));
  if ('headline' in text) return `\n${paint(stream, 'bold', fold(stream, text.headline, 0))}`;
  if ('table' in text) {
    const rows = text.table.map((row) => row.map(redact));
    const table = layOutTable(rows, text.title ? 2 : 0, widthOf(stream));
    return text.title ? `${text.title}\n${table}` : table;
  }
  if ('verbatim' in text) return text.verbatim;
  return text.isCommand ? foldLines(stream, text.unredacted) : text.unredacted;
}

/** The purposes are shell comments, so that a whole line can be pasted. They are omitted where they do not fit. */
export function describeNextCommands(commands: NextCommand[]): string {
  const width = Math.min(widthOf('stderr'), WIDEST_PROSE);
  const fitting = commands.filter(([command, purpose]) => `  ${command}  # ${purpose}`.length <= width);
  const column = Math.min(
    Math.max(...fitting.map(([command]) => command.length)),
    ...fitting.map(([, purpose]) => width - `    # ${purpose}`.length),
  );
  const lines = commands.map((each) => {
    const [command, purpose] = each;
    if (!fitting.includes(each)) return describeText('stderr', `  ${command}`);
    return `  ${redact(command).padEnd(column)}  ${paint('stderr', 'dim', `# ${purpose}`)}`;
  });
  return ['Next:', ...lines].join('\n');
}
