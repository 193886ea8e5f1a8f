import { mkdirSync, openSync, readdirSync, rmSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { keepLogIn } from '../engine/log.ts';
import { canChange, openToAppend, userBehindRoot } from './user.ts';

const LOGS_KEPT = 20;
let opened: string | undefined;

/** Starts the log file in `folder`, or at `path`, and returns where it is; undefined if it cannot be written. */
export function openLog(folder: string, path?: string): string | undefined {
  if (opened) return opened;
  const target = path ?? join(folder, `${new Date().toISOString().replace(/[:.]/g, '-')}.log`);
  try {
    const descriptor = openFile(target);
    const older = path ? [] : readdirSync(folder).filter((name) => name !== basename(target));
    for (const old of older.sort().slice(0, -LOGS_KEPT)) rmSync(join(folder, old));
    if (keepLogIn(descriptor)) opened = target;
    return opened;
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
