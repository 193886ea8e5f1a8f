import type { Outcome, RunEvent, StepResult, Transfer } from '../../engine/plan.ts';
import { redact } from '../../engine/redact.ts';
import { fold, isTerminal, paint, type Style, write } from './streams.ts';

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
  private readonly running = new Map<string, RunningStep>();
  private readonly live = isTerminal('stderr');
  /** A fleet reads the runs on its hosts as one JSON event a line. */
  private readonly asJson = process.env.SLIPWAY_PROGRESS === 'json';
  private linesDrawn = 0;
  private frames?: NodeJS.Timeout;

  /** A line that stays, above the live ones. */
  print(text: string): void {
    this.erase();
    write('stderr', `${text}\n`);
    this.draw();
  }

  warn(text: string): void {
    if (this.asJson) this.show({ type: 'warning', text });
    else this.print(`${paint('stderr', 'yellow', 'Warning:')} ${fold('stderr', text, 9)}`);
  }

  show(event: RunEvent): void {
    if (this.asJson)
      this.print(JSON.stringify(event, (_, value) => (typeof value === 'string' ? redact(value) : value)));
    else if (event.type === 'warning') this.warn(event.text);
    else if (event.type === 'start') this.start(event.id, event.title);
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
    this.print(`     ${step.title}: ${said}`);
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
    if (!this.live) return;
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
  return `${lead} ${fold('stderr', `${title}${note ? paint('stderr', 'dim', ` (${note})`) : ''}`, 2)}`;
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
