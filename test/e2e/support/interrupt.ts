import { expect } from 'vitest';
import { type Host, quote, type RunOptions } from '../../lab/index.ts';

export const there = (pattern: string) => `compgen -G "${pattern}" >/dev/null`;

/**
 * A script that runs `argv`, and does `action` to its `$pid` as soon as `state`, a shell test, holds. The run's log is
 * in `$log`. It fails if the run ends first. It works inside the host, since a short step is over before a signal from
 * outside could come.
 */
export function catching(argv: string[], state: string, action: string) {
  return `log=$(mktemp); set -m; ${[...argv, '--verbose'].map(quote).join(' ')} </dev/null &>$log & pid=$!
    renice -n 10 -p $pid >/dev/null
    until ${state}; do kill -0 $pid || { cat $log >&2; exit 1; }; read -rt 0.002 <> <(:) || true; done
    ${action}`;
}

export const logged = (line: string) => `[[ $(<$log) == *${quote(line)}* ]]`;

/** Signals a run once `state` holds, and returns what it had said. */
export async function interrupt(host: Host, argv: string[], state: string, options: RunOptions, signal = 'KILL') {
  const script = catching(argv, state, `kill -${signal} $pid; ! wait $pid || exit 1; cat $log`);
  const { code, stdout, stderr } = await host.run(script, options);
  expect(code, `The run was not caught while ${state}: ${stderr}`).toBe(0);
  return stdout;
}
