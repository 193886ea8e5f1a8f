import { appendFileSync, mkdirSync, readdirSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { redact } from './redact.ts';

const LOGS_KEPT = 20;

// Lines wait in memory until something changes or fails, so that a dry run or an idle rerun writes nothing.
const waiting: string[] = [];
let file: string | undefined;
let echo: ((line: string) => void) | undefined;

export function log(text: string): void {
  echo?.(text);
  waiting.push(`${new Date().toISOString()} ${text}\n`);
  if (file) flush(file);
}

/** Also hands every line to `listener`, for --verbose. */
export function echoLog(listener: (line: string) => void): void {
  echo = listener;
}

/** Starts the log file in `folder`, or at `path`, and returns where it is; undefined if it cannot be written. */
export function openLog(folder: string, path?: string): string | undefined {
  if (file) return file;
  const target = path ?? join(folder, `${new Date().toISOString().replace(/[:.]/g, '-')}.log`);
  try {
    mkdirSync(dirname(target), { recursive: true });
    if (!path) for (const old of readdirSync(folder).sort().slice(0, -LOGS_KEPT)) rmSync(join(folder, old));
  } catch {
    return undefined;
  }
  if (flush(target)) file = target;
  return file;
}

/** A log that cannot be written must not stop the work, least of all an uninstall on a full disk. */
function flush(target: string): boolean {
  try {
    appendFileSync(target, redact(waiting.join('')), { mode: 0o600 });
    waiting.length = 0;
    return true;
  } catch {
    return false;
  }
}
