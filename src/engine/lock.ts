import { Database } from 'bun:sqlite';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { codeOf, SlipwayError } from './errors.ts';
import { isAlive } from './pid.ts';

export interface Lock {
  release(): void;
}

/** Who this run is, for the message that a second run gets. */
export function describeRun(command: string): string {
  return `slipway ${command}, process ${process.pid} on ${hostname()}`;
}

export function alreadyRunning(holder: string): SlipwayError {
  return new SlipwayError('already-running', `Another run is at work here: ${holder}.`, {
    fix: 'Wait for it to end, or stop it, then run the same command.',
  });
}

export function displaced(what: string): SlipwayError {
  return new SlipwayError('lock-lost', `This run lost its lock on ${what}, and has stopped making changes.`, {
    evidence: 'A lock lapses when this machine sleeps or loses its network, and another run may then take it.',
    fix: 'Wait for any other run to end, then run the same command.',
  });
}

/** SQLite's lock is the kernel's, on every platform, so it ends with the process however that dies. */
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

/** Told without taking the lock, which would turn away a run that starts at that moment. */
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
