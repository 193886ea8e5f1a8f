import { mkdirSync, openSync, readdirSync, rmSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { messageOf } from '../engine/errors.ts';
import { keepLogIn, log } from '../engine/log.ts';
import { canChange, openToAppend, userBehindRoot } from './user.ts';

const LOGS_KEPT = 20;
let opened: string | undefined;

/** Opens the log file at `path`, or in `directory` if that fails. Returns its path, or undefined if neither works. */
export function openLog(directory: string, path?: string): string | undefined {
  opened ??= (path && startLog(directory, path)) || startLog(directory);
  return opened;
}

function startLog(directory: string, path?: string): string | undefined {
  const target = path ?? join(directory, `${new Date().toISOString().replace(/[:.]/g, '-')}.log`);
  try {
    const descriptor = openFile(target);
    const older = path ? [] : readdirSync(directory).filter((name) => name !== basename(target));
    for (const old of older.sort().slice(0, -LOGS_KEPT)) rmSync(join(directory, old));
    return keepLogIn(descriptor) ? target : undefined;
  } catch (error) {
    if (path) log(`--log-file is not used: ${messageOf(error)}`);
    return undefined;
  }
}

function openFile(path: string): number {
  const user = userBehindRoot();
  if (user && canChange(user, path)) return openToAppend(user, path);
  mkdirSync(dirname(path), { recursive: true });
  return openSync(path, 'a', 0o600);
}
