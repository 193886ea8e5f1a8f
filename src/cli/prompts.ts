import { closeSync, constants, openSync, readSync } from 'node:fs';
import { PassThrough, type Readable, type Writable } from 'node:stream';
import { ReadStream, WriteStream } from 'node:tty';
import type { Prompts } from '../engine/caller.ts';
import { interruption } from '../engine/runner.ts';
import { lendTerminal } from '../engine/terminal.ts';

const TERMINAL = '/dev/tty';
const KEYS_EVERY_MS = 15;

/** Whether the user can be asked, even if standard input is a pipe. */
function hasTerminal(): boolean {
  try {
    closeSync(openSync(TERMINAL, 'r'));
    return true;
  } catch {
    return false;
  }
}

export function terminalPrompts(signal: AbortSignal): Prompts | undefined {
  if (!hasTerminal()) return undefined;
  return {
    yesOrNo: (message, initialValue) =>
      ask((clack, streams) => clack.confirm({ message, initialValue, signal, ...streams })),
    text: (message) => ask((clack, streams) => clack.text({ message, signal, ...streams })),
    secret(message, { mayBeEmpty = false } = {}) {
      const validate = (value?: string): string | undefined =>
        mayBeEmpty || value?.trim() ? undefined : 'Paste it, or press Ctrl-C.';
      return ask((clack, streams) => clack.password({ message, validate, signal, ...streams }));
    },
  };
}

type Clack = typeof import('@clack/prompts');

async function ask<T>(
  prompt: (clack: Clack, streams: { input: Readable; output: Writable }) => Promise<T>,
): Promise<Exclude<T, symbol>> {
  const clack = await import('@clack/prompts');
  const { keys, release } = listenToKeys();
  const output = new WriteStream(openSync(TERMINAL, 'w'));
  const answer = await lendTerminal(() => prompt(clack, { input: keys, output })).finally(release);
  if (typeof answer === 'symbol') throw interruption();
  return answer as Exclude<T, symbol>;
}

/** The terminal is polled, since Bun's stream cannot be stopped and would keep reading keys meant for sudo or ssh. */
function listenToKeys(): { keys: Readable; release(): void } {
  const file = openSync(TERMINAL, constants.O_RDONLY | constants.O_NONBLOCK);
  const terminal = new ReadStream(file);
  const keys = Object.assign(new PassThrough(), {
    isTTY: true,
    setRawMode: (raw: boolean) => terminal.setRawMode(raw),
  });
  const polling = setInterval(() => {
    try {
      const typed = Buffer.alloc(4096);
      keys.write(typed.subarray(0, readSync(file, typed)));
    } catch {
      // Nothing has been typed.
    }
  }, KEYS_EVERY_MS);
  return { keys, release: () => clearInterval(polling) };
}
