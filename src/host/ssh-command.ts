// Wraps a command for a remote login shell, which may be any shell and may print anything.

import { randomUUID } from 'node:crypto';
import { PassThrough } from 'node:stream';
import { plainText } from '../engine/redact.ts';
import { commandLine, type ExecOptions, type ExecResult, lastLines } from './exec.ts';

const SYSTEM_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
/** csh rejects words that are much longer than this. */
const WORDS = /(\\0\d{3}|.){1,200}/g;
/** If sudo prompts a second time, for example because the password has changed, it would wait forever. */
export const SUDO_WITHIN_MS = 60_000;
const RUN = '(exec "$@"); status=$?; say "$status"';
/**
 * The output is printed all at once, so that a background job from the login scripts cannot print into the middle of
 * it.
 */
const RUN_THEN_PRINT = `output=$(say begin; ${RUN}; exit "$status"); status=$?; printf "%s\\n" "$output"`;

/** How a command becomes root. */
export interface Elevation {
  prefix: string[];
  /** The password is sent before the command's own input. */
  password?: string;
}

type Streams = Pick<ExecOptions, 'input' | 'onLine'>;

export interface RemoteCommand {
  /** The command line for the login shell. */
  line: string;
  /** The streams for the SSH session. Only lines that arrive while the command runs are forwarded. */
  streams: Streams;
  /** Extracts the command's own output from the session's output. Returns undefined if the command never started. */
  resultIn(session: ExecResult): (ExecResult & { hasEnded: boolean }) | undefined;
}

/**
 * Markers are printed on both streams after sudo has authenticated, to separate the command's output from all other
 * output.
 */
export function remoteCommand(argv: string[], { input, onLine }: Streams, elevation?: Elevation): RemoteCommand {
  const mark = `slipway-${randomUUID().slice(0, 8)}`;
  const script = [
    `cd /; umask 022; say() { printf "\\n%s %s\\n" ${mark} "$1"; }`,
    // If sudo did not read the password, the password must not reach the command.
    elevation?.password && `say ready; until IFS= read -r line || exit; [ "$line" = ${mark} ]; do :; done`,
    elevation && `export PATH="${SYSTEM_PATH}:$PATH"`,
    `say begin; say begin >&2; ${onLine ? RUN : RUN_THEN_PRINT}; say "$status" >&2; exit "$status"`,
  ].filter(Boolean);
  const whole = [...(elevation?.prefix ?? []), '/bin/sh', '-c', script.join('; '), 'sh', ...argv];
  const framed = new RegExp(`^(.*)\\n${mark} begin\\n(.*?)(?:\\n${mark} (\\d+)\\n|$)`, 's');
  const gate = elevation?.password ? afterPassword(elevation.password, mark, input) : undefined;
  let marks = 0;
  return {
    line: inAnyShell(`export PATH="$PATH:${SYSTEM_PATH}"; exec ${commandLine(whole)}`),
    streams: {
      input: gate?.input ?? input,
      onLine(line) {
        if (line === `${mark} ready`) gate?.open();
        else if (line.startsWith(`${mark} `)) marks++;
        else if (line && marks > 0 && marks < 4) onLine?.(line);
      },
    },
    resultIn(session) {
      const [, before = '', stdout, status] = framed.exec(session.stdout) ?? [];
      if (stdout === undefined) return undefined;
      // A session recorder may merge both streams into one.
      const stderr = framed.exec(session.stderr)?.[2] ?? lastOutputLines({ stdout: before, stderr: '' });
      return { code: status ? Number(status) : session.code || 1, stdout, stderr, hasEnded: !!status };
    },
  };
}

/**
 * The input is delayed until sudo has started the command, because sudo-rs discards any input that arrives with the
 * password.
 */
function afterPassword(password: string, mark: string, rest: Streams['input'] = '') {
  const input = new PassThrough();
  const isWhole = typeof rest === 'string' || Buffer.isBuffer(rest);
  input.write(`${password}\n`);
  if (!isWhole) rest.on('error', () => input.end());
  const patience = setTimeout(() => input.end(), SUDO_WITHIN_MS).unref();
  const open = (): void => {
    clearTimeout(patience);
    if (input.writableEnded) return;
    input.write(`${mark}\n`);
    if (isWhole) input.end(rest);
    else rest.pipe(input);
  };
  return { input, open };
}

/**
 * Returns a command line that runs a POSIX script from any login shell. Bourne shells, fish, csh and nushell treat
 * single quotes alike only for printable text without quotes, `!` or double backslashes, so all else is sent as octal
 * escapes.
 */
function inAnyShell(script: string): string {
  const octal = (byte: number): string => `\\0${byte.toString(8).padStart(3, '0')}`;
  const escaped = script.replace(/[^ -~]|['!\\]/gu, (character) => [...Buffer.from(character)].map(octal).join(''));
  const words = (escaped.match(WORDS) ?? []).map((word) => `'${word}'`);
  return `exec /bin/sh -c 'eval "$(printf %b "$@")"' sh ${words.join(' ')}`;
}

/** Returns the last lines that a login or sudo printed, without terminal control codes. */
export function lastOutputLines({ stdout, stderr }: Omit<ExecResult, 'code'>, count = 3): string {
  const plain = plainText(`${stdout}\n${stderr}`)
    .split('\n')
    .map((line) => line.trim());
  return lastLines(plain.filter((line) => line && !/^slipway-\w{8} \w+$/.test(line)).join('\n'), count);
}
