import { spawn } from 'node:child_process';
import type { Writable } from 'node:stream';

/** It keeps the last line that it read, and acts on it when its input closes, as that does however Slipway ends. */
const REAPER = 'while read -r line; do groups=$line; done; for group in $groups; do kill -s TERM -- "-$group"; done';

const groups = new Set<number>();
let reaper: Writable | undefined;

/**
 * Has a child's process group ended if Slipway is killed first, so that no orphan works on beside the next run.
 * Returns the function to call when the child has ended.
 */
export function endWithUs(group: number): () => void {
  reaper ??= startReaper();
  const tell = (): void => void reaper?.write(`${[...groups].join(' ')}\n`);
  groups.add(group);
  tell();
  return () => {
    groups.delete(group);
    tell();
  };
}

function startReaper(): Writable {
  const child = spawn('/bin/sh', ['-c', REAPER], {
    stdio: ['pipe', 'ignore', 'ignore'],
    detached: true,
    cwd: '/',
    env: {},
  });
  child.on('error', () => {}).unref();
  return child.stdin.on('error', () => {});
}
