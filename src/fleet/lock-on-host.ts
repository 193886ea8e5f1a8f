// The fleet's lock, as a command that runs on one of its hosts sees it.

import { pollUntil, withTimeout } from '../engine/async.ts';
import { alreadyRunning } from '../engine/lock.ts';
import { exec } from '../host/exec.ts';
import { readText } from '../host/files.ts';

export const LOCK_FILE = '/run/slipway-fleet.lock';
/** A fleet run names itself in this to the commands that it starts. */
export const HOLDER_VARIABLE = 'SLIPWAY_FLEET_RUN';
/** For a run that has just ended, whose session is still closing. */
const PATIENCE_MS = 3_000;

/** Call it with the host's own lock held. A fleet run takes the two in the other order, so one of them sees the other. */
export async function requireNoFleetRun(signal: AbortSignal, file = LOCK_FILE): Promise<void> {
  const holder = (await readText(file))?.trim();
  if (!holder || holder === process.env[HOLDER_VARIABLE]) return;
  const isFree = async (): Promise<boolean> => (await exec(['flock', '-ns', file, 'true'], { signal })).code !== 1;
  await pollUntil(isFree, withTimeout(PATIENCE_MS, signal), 500).catch(() => {
    signal.throwIfAborted();
    throw alreadyRunning(holder);
  });
}
