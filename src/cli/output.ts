// All that reaches the user: the two streams, the forms of text on them, and the progress of steps.

import type { Text } from '../actions/action.ts';
import type { SlipwayError } from '../engine/errors.ts';
import type { Finding, Level } from '../engine/findings.ts';
import type { Outcome, RunEvent, StepResult, Transfer } from '../engine/plan.ts';
import { maskSecrets, redact } from '../engine/redact.ts';
import { isTerminalLent, whenTerminalIsLent } from '../engine/terminal.ts';

type StreamName = 'stdout' | 'stderr';

const STYLES = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33, cyan: 36 } as const;
type Style = keyof typeof STYLES;

const WIDEST_PROSE = 100;

const pending: Partial<Record<StreamName, Promise<void>>> = {};

/** The one way out to the user, past the redactor. */
export function write(name: StreamName, text: string): void {
  writeUnredacted(name, maskSecrets(text));
}

/** Only for the join line, whose expiring token is the result that was asked for. */
export function writeUnredacted(name: StreamName, text: string): void {
  // A reader that has gone, as after a dropped SSH connection, is no reason to stop halfway.
  if (!pending[name]) process[name].on('error', () => {});
  pending[name] = new Promise((resolve) => process[name].write(text, () => resolve()));
}

export async function flushOutput(): Promise<void> {
  await Promise.all(Object.values(pending));
}

function isTerminal(name: StreamName): boolean {
  return !!process[name].isTTY && process.env.TERM !== 'dumb';
}

function paint(name: StreamName, style: Style, text: string): string {
  return isTerminal(name) && !process.env.NO_COLOR ? `\x1b[${STYLES[style]}m${text}\x1b[0m` : text;
}

/** Prose for a stream, its later lines indented. It is folded only on a terminal, so that logs can be searched. */
export function fold(name: StreamName, text: string, indent: number, aside?: string): string {
  const width = Math.min(process[name].columns || 80, WIDEST_PROSE) - indent;
  const safe = redact(text) + (aside ? paint(name, 'dim', ` ${redact(aside)}`) : '');
  const folded = isTerminal(name) ? Bun.wrapAnsi(safe, width) : safe;
  return folded.replaceAll('\n', `\n${' '.repeat(indent)}`);
}

const LEVEL_STYLES: Record<Level, Style> = { pass: 'green', warn: 'yellow', skip: 'dim', fail: 'red' };
/** Further right, too little of the line is left to fold into. */
const LATEST_FOLDED_COLUMN = 50;

export function describeFinding(stream: StreamName, { id, level, message, fix }: Finding): string {
  const label = paint(stream, LEVEL_STYLES[level], level.toUpperCase());
  const line = `${label} ${fold(stream, message, 5, `[${id}]`)}`;
  return fix ? `${line}\n     Fix: ${fold(stream, fix, 10)}` : line;
}

function describeWarning(id: string, text: string): string {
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

/** Rows as aligned columns. On a terminal, the last cell of a row is folded within its column. */
function table(rows: string[][], indent = '  '): string {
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
  if (typeof text === 'string') return redact(text).replace(/^\S.*/gm, (line) => fold(stream, line, 0));
  if ('headline' in text) return `\n${paint(stream, 'bold', fold(stream, text.headline, 0))}`;
  if ('table' in text) return text.title ? `${text.title}\n${table(text.table)}` : table(text.table, '');
  return 'verbatim' in text ? text.verbatim : text.unredacted;
}

const SPINNER = '⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏';
const FRAME_MS = 100;
const BAR_WIDTH = 16;
/** Elsewhere than on a terminal, a step speaks this often at most. */
const PLAIN_EVERY_MS = 5_000;

const MARKS: Record<Outcome, [mark: string, word: string, style: Style]> = {
  changed: ['✓', 'done', 'green'],
  unchanged: ['·', 'ok', 'dim'],
  skipped: ['-', 'skip', 'dim'],
  planned: ['+', 'plan', 'cyan'],
  failed: ['✗', 'FAIL', 'red'],
};

interface RunningStep {
  title: string;
  text?: string;
  transfer?: Transfer;
  spokeAt: number;
  spoke?: string;
}

/** Progress on standard error: live lines on a terminal, plain ones elsewhere. */
export class Progress {
  /** Only warnings are shown, and the steps that failed or are planned. */
  isQuiet = false;
  private readonly running = new Map<string, RunningStep>();
  private readonly live = isTerminal('stderr');
  /** A fleet reads the runs on its hosts as one JSON event a line. */
  private readonly asJson = process.env.SLIPWAY_PROGRESS === 'json';
  private linesDrawn = 0;
  private frames?: NodeJS.Timeout;

  constructor() {
    whenTerminalIsLent(() => this.erase());
  }

  /** A line that stays, above the live ones. */
  print(text: string): void {
    this.erase();
    write('stderr', `${text}\n`);
    this.draw();
  }

  show(event: RunEvent): void {
    if (this.asJson)
      this.print(JSON.stringify(event, (_, value) => (typeof value === 'string' ? redact(value) : value)));
    else if (event.type === 'warning') this.print(describeWarning(event.id, event.text));
    else if (this.isQuiet) {
      if (event.type === 'end' && ['failed', 'planned'].includes(event.result.outcome)) this.end(event.result);
    } else if (event.type === 'start') this.start(event.id, event.title);
    else if (event.type === 'progress') this.update(event.id, event.text, event.transfer);
    else this.end(event.result);
  }

  private start(id: string, title: string): void {
    this.running.set(id, { title, spokeAt: Date.now() });
    if (this.live) this.frames ??= setInterval(() => this.draw(), FRAME_MS).unref();
    else this.print(`...  ${title}`);
  }

  private update(id: string, text: string, transfer?: Transfer): void {
    const step = this.running.get(id);
    if (!step) return;
    Object.assign(step, { text, transfer });
    const said = transfer ? `${text} ${amount(transfer)}` : text;
    if (this.live || said === step.spoke || Date.now() - step.spokeAt < PLAIN_EVERY_MS) return;
    Object.assign(step, { spokeAt: Date.now(), spoke: said });
    this.print(`     ${step.title}: ${redact(said)}`);
  }

  private end(result: StepResult): void {
    this.running.delete(result.id);
    if (this.running.size === 0) {
      clearInterval(this.frames);
      this.frames = undefined;
    }
    this.print(describeResult(result));
  }

  private erase(): void {
    if (this.linesDrawn > 0) write('stderr', `\x1b[${this.linesDrawn}A\x1b[J`);
    this.linesDrawn = 0;
  }

  private draw(): void {
    if (!this.live || isTerminalLent()) return;
    const spinner = paint('stderr', 'cyan', SPINNER.charAt(Math.floor(Date.now() / FRAME_MS) % SPINNER.length));
    const width = (process.stderr.columns || 80) - 3;
    const lines = [...this.running.values()]
      .slice(0, (process.stderr.rows || 24) - 2)
      .map(({ title, text, transfer }) => {
        const detail = transfer ? `${bar(transfer)}${amount(transfer)}` : redact(text ?? '').replace(/\s+/g, ' ');
        const line = `${title}  ${detail}`.slice(0, width);
        return `${spinner} ${line.slice(0, title.length)}${paint('stderr', 'dim', line.slice(title.length))}\n`;
      });
    this.erase();
    write('stderr', lines.join(''));
    this.linesDrawn = lines.length;
  }
}

export function describeResult({ outcome, title, ms, reason }: StepResult): string {
  const [mark, word, style] = MARKS[outcome];
  const note = reason ?? (outcome === 'changed' && ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : undefined);
  const lead = isTerminal('stderr') ? paint('stderr', style, mark) : word.padEnd(4);
  return `${lead} ${fold('stderr', title, 2, note && `(${note})`)}`;
}

function bar({ bytes, total }: Transfer): string {
  if (!total) return '';
  const filled = Math.round((Math.min(bytes, total) / total) * BAR_WIDTH);
  return `${'█'.repeat(filled)}${'░'.repeat(BAR_WIDTH - filled)} `;
}

function amount({ bytes, total }: Transfer): string {
  const megabytes = (count: number): string => (count / 1e6).toFixed(1);
  return `${megabytes(bytes)}${total ? `/${megabytes(total)}` : ''} MB`;
}
