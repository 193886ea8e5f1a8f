import { Database } from 'bun:sqlite';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { codeOf, SlipwayError } from './errors.ts';
import { isAlive } from './pid.ts';

export interface Lock {
  release(): void;
}

/** Identifies this run in the error that a second run gets. */
export function describeRun(command: string): string {
  return `slipway ${command}, process ${process.pid} on ${hostname()}`;
}

export function alreadyRunning(holder: string): SlipwayError {
  return new SlipwayError('already-running', `Another Slipway process is running: ${holder}.`, {
    fix: 'Wait for it to finish, or stop it, then run the same command.',
  });
}

export function displaced(what: string): SlipwayError {
  return new SlipwayError('lock-lost', `This run lost its lock on ${what}, and has stopped making changes.`, {
    evidence: 'A lock expires when this machine sleeps or loses its network, and another run may then take it.',
    fix: 'Wait for any other run to finish, then run the same command.',
  });
}

/** SQLite uses a kernel file lock on every platform, so the lock is released even if the process is killed. */
export function takeLock(path: string, command: string): Lock {
  const holderFile = `${path}.holder`;
  const database = new Database(path);
  try {
    database.run('PRAGMA journal_mode = OFF');
    database.run('BEGIN EXCLUSIVE');
  } catch (error) {
    database.close();
    if (codeOf(error) !== 'SQLITE_BUSY') throw error;
    throw alreadyRunning(readHolder(holderFile));
  }
  writeFileSync(holderFile, `${describeRun(command)}, since ${new Date().toISOString()}`);
  return {
    release() {
      rmSync(holderFile, { force: true });
      database.close();
    },
  };
}

/** This does not take the lock, since that would block a run that starts at the same moment. */
export function hasLiveHolder(path: string): boolean {
  return isAlive(Number(/process (\d+)/.exec(readHolder(`${path}.holder`))?.[1]));
}

function readHolder(holderFile: string): string {
  try {
    return readFileSync(holderFile, 'utf8');
  } catch {
    return 'a run that has only just started';
  }
}
