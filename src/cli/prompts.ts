import { closeSync, openSync } from 'node:fs';
import { ReadStream, WriteStream } from 'node:tty';
import { SlipwayError } from '../engine/errors.ts';
import { interruption } from '../engine/runner.ts';

const TERMINAL = '/dev/tty';

/** Whether there is someone to ask, though standard input may be a pipe. */
export function hasTerminal(): boolean {
  try {
    closeSync(openSync(TERMINAL, 'r'));
    return true;
  } catch {
    return false;
  }
}

export function cancelled(): SlipwayError {
  return new SlipwayError('cancelled', 'Cancelled. Nothing was changed.', {
    fix: 'Run the same command when you are ready.',
  });
}

export function askYesOrNo(message: string, initialValue: boolean, signal: AbortSignal): Promise<boolean> {
  return ask((clack, streams) => clack.confirm({ message, initialValue, signal, ...streams }));
}

export function askText(message: string, signal: AbortSignal): Promise<string> {
  return ask((clack, streams) => clack.text({ message, signal, ...streams }));
}

export function askUnseen(message: string, signal: AbortSignal): Promise<string> {
  const validate = (value?: string): string | undefined => (value?.trim() ? undefined : 'Paste it, or press Ctrl-C.');
  return ask((clack, streams) => clack.password({ message, validate, signal, ...streams }));
}

type Clack = typeof import('@clack/prompts');
let streams: { input: ReadStream; output: WriteStream } | undefined;

async function ask<T>(
  prompt: (clack: Clack, terminal: NonNullable<typeof streams>) => Promise<T>,
): Promise<Exclude<T, symbol>> {
  const clack = await import('@clack/prompts');
  // Standard input where it can be: a stream on /dev/tty never stops reading, and takes keys meant for sudo or ssh.
  streams ??= {
    input: process.stdin.isTTY ? process.stdin : new ReadStream(openSync(TERMINAL, 'r')),
    output: new WriteStream(openSync(TERMINAL, 'w')),
  };
  const answer = await prompt(clack, streams);
  streams.input.pause();
  if (typeof answer === 'symbol') throw interruption();
  return answer as Exclude<T, symbol>;
}
