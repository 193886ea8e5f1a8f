import { expect } from 'vitest';
import { type Host, quote, type RunOptions } from '../../lab/index.ts';

export const there = (pattern: string) => `compgen -G "${pattern}" >/dev/null`;

/**
 * Returns a script that runs `argv`, and runs `action` on its `$pid` as soon as the shell test `state` is true. The
 * command's log is in `$log`. The script fails if the command exits first. It runs inside the host, because a short
 * step would finish before a signal from outside could arrive.
 */
export function catching(argv: string[], state: string, action: string) {
  return `log=$(mktemp); set -m; ${[...argv, '--verbose'].map(quote).join(' ')} </dev/null &>$log & pid=$!
    renice -n 10 -p $pid >/dev/null
    until ${state}; do kill -0 $pid || { cat $log >&2; exit 1; }; read -rt 0.002 <> <(:) || true; done
    ${action}`;
}

export const logged = (line: string) => `[[ $(<$log) == *${quote(line)}* ]]`;

/** Signals a command once `state` is true, and returns its output. */
export async function interrupt(host: Host, argv: string[], state: string, options: RunOptions, signal = 'KILL') {
  const script = catching(argv, state, `kill -${signal} $pid; ! wait $pid || exit 1; cat $log`);
  const { code, stdout, stderr } = await host.run(script, options);
  expect(code, `The run was not caught while ${state}: ${stderr}`).toBe(0);
  return stdout;
}
