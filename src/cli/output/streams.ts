import { redact } from '../../engine/redact.ts';

export type StreamName = 'stdout' | 'stderr';

const STYLES = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33, cyan: 36 } as const;
export type Style = keyof typeof STYLES;

const WIDEST_PROSE = 100;

const pending: Partial<Record<StreamName, Promise<void>>> = {};

/** The one way out to the user, past the redactor. */
export function write(name: StreamName, text: string): void {
  writeUnredacted(name, redact(text));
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

export function isTerminal(name: StreamName): boolean {
  return !!process[name].isTTY && process.env.TERM !== 'dumb';
}

export function paint(name: StreamName, style: Style, text: string): string {
  return isTerminal(name) && !process.env.NO_COLOR ? `\x1b[${STYLES[style]}m${text}\x1b[0m` : text;
}

/** Prose for a stream, its later lines indented. It is folded only on a terminal, so that logs can be searched. */
export function fold(name: StreamName, text: string, indent: number): string {
  const width = Math.min(process[name].columns || 80, WIDEST_PROSE) - indent;
  const safe = redact(text);
  const folded = isTerminal(name) ? Bun.wrapAnsi(safe, width) : safe;
  return folded.replaceAll('\n', `\n${' '.repeat(indent)}`);
}
