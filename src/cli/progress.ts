// The progress of steps on standard error: spinner lines on a terminal, and plain lines elsewhere.

import type { RunEvent, StepResult, Transfer } from '../engine/plan.ts';
import { redact } from '../engine/redact.ts';
import { NOT_NEEDED } from '../engine/runner.ts';
import { isTerminalLent, whenTerminalIsLent } from '../engine/terminal.ts';
import { describeWarning, isTerminal, paint, write } from './output.ts';
import { describeResult, LABEL_WIDTH, labelled } from './step-text.ts';

const SPINNER = '⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏';
const FRAME_MS = 100;
const BAR_WIDTH = 12;
/** In a plain log, a step reports its progress at most this often. */
const PLAIN_EVERY_MS = 5_000;

interface RunningStep {
  title: string;
  startedAt: number;
  text?: string;
  transfer?: Transfer;
  spokeAt: number;
  spoke?: string;
}

export class Progress {
  /** `quiet` shows only warnings and failures, and `verbose` shows every step. */
  level: 'quiet' | 'normal' | 'verbose' = 'normal';
  /** A fleet reads the runs on its hosts as one JSON event a line. */
  readonly asJson = process.env.SLIPWAY_PROGRESS === 'json';
  private readonly running = new Map<string, RunningStep>();
  private readonly live = isTerminal('stderr');
  private linesDrawn = 0;
  private frames?: NodeJS.Timeout;
  private isAfterBlankLine = true;

  constructor() {
    whenTerminalIsLent(() => this.draw());
  }

  /** Prints a permanent line above the spinner lines. */
  print(text: string): void {
    const line = this.isAfterBlankLine ? text.replace(/^\n/, '') : text;
    this.isAfterBlankLine = line.endsWith('\n');
    this.draw(`${line}\n`);
  }

  /** For text on standard output, which may be the same terminal. */
  noteOtherOutput(): void {
    this.isAfterBlankLine = false;
  }

  show(event: RunEvent): void {
    if (this.asJson)
      this.print(JSON.stringify(event, (_, value) => (typeof value === 'string' ? redact(value) : value)));
    else if (event.type === 'warning') this.print(describeWarning(event.id, event.text));
    else if (event.type === 'end') this.end(event.result);
    else if (event.type === 'progress') this.update(event.id, event.text, event.transfer);
    else if (this.level !== 'quiet' && event.kind !== 'record') this.start(event.id, event.title);
  }

  private start(id: string, title: string): void {
    const now = performance.now();
    this.running.set(id, { title, startedAt: now, spokeAt: now });
    if (this.live) this.frames ??= setInterval(() => this.draw(), FRAME_MS).unref();
    else this.print(labelled(['started', 'dim'], title));
  }

  private update(id: string, text: string, transfer?: Transfer): void {
    const step = this.running.get(id);
    if (!step) return;
    Object.assign(step, { text, transfer });
    const said = transfer ? `${text} ${amount(transfer)}` : text;
    if (this.live || said === step.spoke || performance.now() - step.spokeAt < PLAIN_EVERY_MS) return;
    Object.assign(step, { spokeAt: performance.now(), spoke: said });
    this.print(labelled(['running', 'dim'], `${step.title}: ${said}`));
  }

  private end(result: StepResult): void {
    const wasShown = this.running.delete(result.id);
    if (this.running.size === 0) {
      clearInterval(this.frames);
      this.frames = undefined;
    }
    if (this.isWorthALine(result, wasShown)) this.print(describeResult(result));
    else if (wasShown) this.draw();
  }

  /** The other steps are counted at the end, and those of a dry run are listed as its plan. */
  private isWorthALine({ outcome, kind, reason }: StepResult, wasShown: boolean): boolean {
    if (outcome === 'failed' || this.level === 'verbose') return true;
    if (this.level === 'quiet' || kind === 'record') return false;
    // In a log, a step that was shown as started needs an end.
    if (reason === NOT_NEEDED) return wasShown && !this.live;
    return outcome === 'changed' || outcome === 'skipped';
  }

  /** One write replaces the spinner lines, so they do not flicker. */
  private draw(above = ''): void {
    // The terminal's echo of Ctrl-C leaves the cursor in the middle of a line.
    const erase = this.linesDrawn > 0 ? `\r\x1b[${this.linesDrawn}A\x1b[J` : '';
    const shown = this.live && !isTerminalLent() ? [...this.running.values()] : [];
    const lines = shown.slice(0, Math.max((process.stderr.rows || 24) - 2, 1)).map(spinnerLine);
    this.linesDrawn = lines.length;
    const text = erase + above + lines.join('');
    if (text) write('stderr', text);
  }
}

/** It must fit on one row, since the rows are erased by their count. */
function spinnerLine({ title, text = '', transfer, startedAt }: RunningStep): string {
  const now = performance.now();
  const seconds = `${Math.floor((now - startedAt) / 1000)} s`.padEnd(LABEL_WIDTH - 2);
  const detail = transfer ? `${bar(transfer)}${amount(transfer)}` : text.replace(/\s+/g, ' ');
  const head = redact(`${seconds} ${title}`).replaceAll('\n', ' ');
  const line = shortened(`${head}  ${redact(detail)}`.trimEnd(), (process.stderr.columns || 80) - 3);
  const spinner = paint('stderr', 'cyan', SPINNER.charAt(Math.floor(now / FRAME_MS) % SPINNER.length));
  return `${spinner} ${line.slice(0, head.length)}${paint('stderr', 'dim', line.slice(head.length))}\n`;
}

function shortened(text: string, width: number): string {
  if (Bun.stringWidth(text) <= width) return text;
  const [start = ''] = Bun.wrapAnsi(text, Math.max(width - 1, 1), { hard: true }).split('\n');
  return `${start}…`;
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
