// A command as it passes through a host's login, which may be any shell and may print anything.

import { randomUUID } from 'node:crypto';
import { PassThrough } from 'node:stream';
import { plainText } from '../engine/redact.ts';
import { commandLine, type ExecOptions, type ExecResult, lastLines } from './exec.ts';

const SYSTEM_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
/** csh refuses a word of much more than this. */
const WORDS = /(\\0\d{3}|.){1,200}/g;
/** A sudo that asks a second time, as for a password that has changed, would wait for ever. */
export const SUDO_WITHIN_MS = 60_000;
const RUN = '(exec "$@"); status=$?; say "$status"';
/** Output that is printed all at once leaves no room for that of a job which the login left in the background. */
const RUN_THEN_PRINT = `output=$(say begin; ${RUN}; exit "$status"); status=$?; printf "%s\\n" "$output"`;

/** How a command becomes root. */
export interface Elevation {
  prefix: string[];
  /** Goes ahead of the command's own input. */
  password?: string;
}

type Streams = Pick<ExecOptions, 'input' | 'onLine'>;

export interface RemoteCommand {
  /** For the login shell. */
  line: string;
  /** For the session. Only the lines that come while the command runs are passed on. */
  streams: Streams;
  /** The command's own part of what the session printed. Undefined if it never started. */
  resultIn(session: ExecResult): (ExecResult & { hasEnded: boolean }) | undefined;
}

/** Marks on both streams, printed once sudo has had its say, tell the command's output from all else. */
export function remoteCommand(argv: string[], { input, onLine }: Streams, elevation?: Elevation): RemoteCommand {
  const mark = `slipway-${randomUUID().slice(0, 8)}`;
  const script = [
    `cd /; umask 022; say() { printf "\\n%s %s\\n" ${mark} "$1"; }`,
    // If sudo did not read the password after all, it must not reach the command.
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
      // A session recorder may send both streams to one.
      const stderr = framed.exec(session.stderr)?.[2] ?? saidIn({ stdout: before, stderr: '' });
      return { code: status ? Number(status) : session.code || 1, stdout, stderr, hasEnded: !!status };
    },
  };
}

/** The input is held back until sudo has let the command start, since sudo-rs swallows whatever comes with the password. */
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
 * A line that runs a POSIX script. The Bourne shells, fish, csh and nushell agree on single quotes only around
 * printable text with no quote, no `!` and no two backslashes, so all else travels as an octal escape.
 */
function inAnyShell(script: string): string {
  const octal = (byte: number): string => `\\0${byte.toString(8).padStart(3, '0')}`;
  const escaped = script.replace(/[^ -~]|['!\\]/gu, (character) => [...Buffer.from(character)].map(octal).join(''));
  const words = (escaped.match(WORDS) ?? []).map((word) => `'${word}'`);
  return `exec /bin/sh -c 'eval "$(printf %b "$@")"' sh ${words.join(' ')}`;
}

/** The end of what a login or sudo printed, without the codes that would act on the user's terminal. */
export function saidIn({ stdout, stderr }: Omit<ExecResult, 'code'>, count = 3): string {
  const plain = plainText(`${stdout}\n${stderr}`)
    .split('\n')
    .map((line) => line.trim());
  return lastLines(plain.filter((line) => line && !/^slipway-\w{8} \w+$/.test(line)).join('\n'), count);
}
