import { appendFileSync } from 'node:fs';
import { redact } from './redact.ts';

// Lines wait in memory until something changes or fails, so that a dry run or an idle rerun writes nothing.
const waiting: string[] = [];
let file: number | undefined;
let echo: ((line: string) => void) | undefined;

export function log(text: string): void {
  echo?.(redact(text));
  waiting.push(`${new Date().toISOString()} ${text}\n`);
  if (file !== undefined) keepLogIn(file);
}

export function logWarning(id: string, text: string): void {
  log(`warn ${id}: ${text}`);
}

/** Also passes every line to `listener`, for --verbose. */
export function echoLog(listener: (line: string) => void): void {
  echo = listener;
}

/** Returns false if the log cannot be written. That must not stop the work, such as an uninstall on a full disk. */
export function keepLogIn(descriptor: number): boolean {
  try {
    appendFileSync(descriptor, redact(waiting.join('')));
    waiting.length = 0;
    file = descriptor;
    return true;
  } catch {
    return false;
  }
}
