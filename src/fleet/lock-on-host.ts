// Checks the fleet lock from a command that runs on one of the fleet's hosts.

import { pollUntil, withTimeout } from '../engine/async.ts';
import { alreadyRunning } from '../engine/lock.ts';
import { exec } from '../host/exec.ts';
import { readText } from '../host/files.ts';

export const LOCK_FILE = '/run/slipway-fleet.lock';
/** A fleet run sets this variable to its own identity for the commands that it starts. */
export const HOLDER_VARIABLE = 'SLIPWAY_FLEET_RUN';
/** This allows time for the SSH session of a run that has just exited to close. */
const PATIENCE_MS = 3_000;

/**
 * Call this while holding the host's own lock. A fleet run takes the two locks in the opposite order, so one process
 * always sees the other.
 */
export async function requireNoFleetRun(signal: AbortSignal, file = LOCK_FILE): Promise<void> {
  const holder = (await readText(file))?.trim();
  if (!holder || holder === process.env[HOLDER_VARIABLE]) return;
  const isFree = async (): Promise<boolean> => (await exec(['flock', '-ns', file, 'true'], { signal })).code !== 1;
  await pollUntil(isFree, withTimeout(PATIENCE_MS, signal), 500).catch(() => {
    signal.throwIfAborted();
    throw alreadyRunning(holder);
  });
}
