import type { Text } from '../../actions/action.ts';
import type { SlipwayError } from '../../engine/errors.ts';
import type { Finding, Level } from '../../engine/findings.ts';
import { fold, paint, type StreamName, type Style } from './streams.ts';

const LEVEL_STYLES: Record<Level, Style> = { pass: 'green', warn: 'yellow', skip: 'dim', fail: 'red' };
/** Further right, too little of the line is left to fold into. */
const LATEST_FOLDED_COLUMN = 50;

export function describeFinding(stream: StreamName, { id, level, message, fix }: Finding): string {
  const label = paint(stream, LEVEL_STYLES[level], level.toUpperCase());
  const line = `${label} ${fold(stream, `${message} ${paint(stream, 'dim', `[${id}]`)}`, 5)}`;
  return fix ? `${line}\n     Fix: ${fold(stream, fix, 10)}` : line;
}

export function describeError({ code, message, evidence, fix }: SlipwayError, logFile: string | undefined): string {
  return [
    `${paint('stderr', 'red', 'Error:')} ${fold('stderr', `${message} ${paint('stderr', 'dim', `[${code}]`)}`, 7)}`,
    evidence && ` Seen: ${fold('stderr', evidence, 7)}`,
    ` Next: ${fold('stderr', fix, 7)}`,
    logFile && `  Log: ${logFile}`,
  ]
    .filter(Boolean)
    .join('\n');
}

/** Rows as aligned columns. On a terminal, the last cell of a row is folded within its column. */
export function table(rows: string[][], indent = '  '): string {
  const widthOf = (column: number): number => Math.max(...rows.map((row) => row[column]?.length ?? 0));
  const widths = (rows[0] ?? []).map((_, column) => widthOf(column));
  const lineOf = (row: string[]): string => {
    const start =
      indent +
      row
        .slice(0, -1)
        .map((cell, column) => `${cell.padEnd(widths[column] ?? 0)}  `)
        .join('');
    const last = row.at(-1) ?? '';
    return `${start}${start.length > LATEST_FOLDED_COLUMN ? last : fold('stdout', last, start.length)}`.trimEnd();
  };
  return rows.map(lineOf).join('\n');
}

/** An indented line is a command or an item of a list, which stays on one line. */
export function describeText(stream: StreamName, text: Exclude<Text, false | undefined>): string {
  if (typeof text === 'string') return text.replace(/^\S.*/gm, (line) => fold(stream, line, 0));
  if ('headline' in text) return `\n${fold(stream, paint(stream, 'bold', text.headline), 0)}`;
  if ('table' in text) return text.title ? `${text.title}\n${table(text.table)}` : table(text.table, '');
  return 'verbatim' in text ? text.verbatim : text.unredacted;
}
