// Runs a command in the foreground. execve is not suitable, because Bun closes inherited pipes and leaves SIGPIPE
// ignored.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fstatSync } from 'node:fs';
import { constants } from 'node:os';

const PASSED_ON = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT'] as const;

/** The watchdog's input closes however Slipway exits, so the command never keeps running after Slipway is killed. */
const WATCHDOG = 'read -r _; kill "$1"';

/**
 * The command gets the terminal, the standard streams and Slipway's signals. Returns its exit code as a shell would
 * report it.
 */
export async function runInForeground(
  [program = '', ...args]: string[],
  env: Record<string, string | undefined>,
): Promise<number> {
  // An argument such as `-f <(…)` refers to a file descriptor that the shell opened, which the child must inherit.
  const named = [...`${args.join(' ')} ${env.KUBECONFIG}`.matchAll(/\/(?:dev|proc\/self)\/fd\/(\d{1,3})\b/g)];
  const open = [0, 1, 2, ...named.map(([, fd]) => Number(fd)).filter(isOpen)];
  const stdio = Array.from({ length: Math.max(...open) + 1 }, (_, fd) =>
    fd < 3 ? 'inherit' : open.includes(fd) ? fd : 'ignore',
  );
  const child = spawn(program, args, { env, stdio });
  for (const name of PASSED_ON) process.on(name, () => child.kill(name));
  const ended = once(child, 'exit') as Promise<[number | null, NodeJS.Signals]>;
  const watchdog = spawn('/bin/sh', ['-c', WATCHDOG, 'sh', `${child.pid}`], {
    stdio: ['pipe', 'ignore', 'ignore'],
    detached: true,
    cwd: '/',
    env: {},
  }).on('error', () => {});
  const [code, signal] = await ended.finally(() => watchdog.kill('SIGKILL'));
  return code ?? 128 + constants.signals[signal];
}

function isOpen(fd: number): boolean {
  try {
    return !!fstatSync(fd);
  } catch {
    return false;
  }
}
