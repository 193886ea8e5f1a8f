import { appendFileSync, mkdirSync, openSync, readdirSync, rmSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { canChange, openToAppend, userBehindRoot } from '../host/user.ts';
import { redact } from './redact.ts';

const LOGS_KEPT = 20;

// Lines wait in memory until something changes or fails, so that a dry run or an idle rerun writes nothing.
const waiting: string[] = [];
let file: { path: string; descriptor: number } | undefined;
let echo: ((line: string) => void) | undefined;

export function log(text: string): void {
  echo?.(text);
  waiting.push(`${new Date().toISOString()} ${text}\n`);
  if (file) flush(file.descriptor);
}

/** Also hands every line to `listener`, for --verbose. */
export function echoLog(listener: (line: string) => void): void {
  echo = listener;
}

/** Starts the log file in `folder`, or at `path`, and returns where it is; undefined if it cannot be written. */
export function openLog(folder: string, path?: string): string | undefined {
  if (file) return file.path;
  const target = path ?? join(folder, `${new Date().toISOString().replace(/[:.]/g, '-')}.log`);
  try {
    const descriptor = openFile(target);
    const older = path ? [] : readdirSync(folder).filter((name) => name !== basename(target));
    for (const old of older.sort().slice(0, -LOGS_KEPT)) rmSync(join(folder, old));
    if (!flush(descriptor)) return undefined;
    file = { path: target, descriptor };
    return target;
  } catch {
    return undefined;
  }
}

function openFile(path: string): number {
  const user = userBehindRoot();
  if (user && canChange(user, path)) return openToAppend(user, path);
  mkdirSync(dirname(path), { recursive: true });
  return openSync(path, 'a', 0o600);
}

/** A log that cannot be written must not stop the work, least of all an uninstall on a full disk. */
function flush(descriptor: number): boolean {
  try {
    appendFileSync(descriptor, redact(waiting.join('')));
    waiting.length = 0;
    return true;
  } catch {
    return false;
  }
}
