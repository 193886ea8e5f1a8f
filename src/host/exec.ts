import { type ChildProcess, spawn } from 'node:child_process';
import { accessSync, constants } from 'node:fs';
import type { Readable, Writable } from 'node:stream';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { workingDirectory } from '../settings/input.ts';
import { childEnvironment } from './environment.ts';

const KILL_AFTER_MS = 3_000;
const EVIDENCE_LINES = 8;

export interface ExecOptions {
  signal?: AbortSignal;
  /** Standard input. Secrets must be passed to a process here or in `env`. */
  input?: string | Buffer | NodeJS.ReadableStream;
  /**
   * These are added to this process's environment, which is passed without its secrets. Undefined removes a variable.
   */
  env?: Record<string, string | undefined>;
  cwd?: string;
  /** Called for each line of standard output or standard error as it arrives. */
  onLine?(line: string): void;
  /** A file descriptor for standard output, for output that is too large to keep in memory. */
  stdoutFd?: number;
}

export interface ExecResult {
  /** This is 127 when the command was not found. */
  code: number;
  stdout: string;
  stderr: string;
}

/** Quotes any text as one word for a POSIX shell. */
export function shellQuote(word: string): string {
  return /^[\w@%+:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;
}

export function commandLine(argv: string[]): string {
  return argv.map(shellQuote).join(' ');
}

/**
 * A child process cannot start in a directory that was deleted, or that this user cannot enter, for example after `su`.
 */
function childDirectory(): string {
  const directory = workingDirectory();
  try {
    accessSync(directory, constants.X_OK);
    return directory;
  } catch {
    return '/';
  }
}

/**
 * Runs a command and returns its result. When the signal aborts, the process and its children are killed, and this
 * throws.
 */
export async function exec(argv: string[], options: ExecOptions = {}): Promise<ExecResult> {
  const { signal, input, onLine, stdoutFd } = options;
  signal?.throwIfAborted();
  const readline = onLine && (await import('node:readline'));
  log(`run ${commandLine(argv)}`);
  // The shell finds the binary, and exits with 127 if there is none.
  const child = spawn('/bin/sh', ['-c', 'exec "$@"', '/bin/sh', ...argv], {
    env: childEnvironment(options.env),
    cwd: options.cwd ?? childDirectory(),
    stdio: [input === undefined ? 'ignore' : 'pipe', stdoutFd ?? 'pipe', 'pipe'],
    // A separate process group lets Slipway stop the children of the process too, without `ps`.
    detached: true,
  });
  const running = resultOf(child);
  const ended = child.pid ? killOnExit(child.pid) : undefined;
  if (child.stdin && input !== undefined) {
    // A process may exit without reading its input. Its exit code shows whether that was an error.
    child.stdin.on('error', () => {});
    if (typeof input === 'string' || Buffer.isBuffer(input)) child.stdin.end(input);
    else input.pipe(child.stdin);
  }
  for (const stream of [child.stdout, child.stderr])
    if (stream && onLine) readline?.createInterface(stream).on('line', onLine);
  let escalation: NodeJS.Timeout | undefined;
  const stop = (): void => {
    signalGroup(child.pid, 'SIGTERM');
    escalation = setTimeout(() => signalGroup(child.pid, 'SIGKILL'), KILL_AFTER_MS);
  };
  if (signal?.aborted) stop();
  signal?.addEventListener('abort', stop, { once: true });

  const result = await running;
  ended?.();
  signal?.removeEventListener('abort', stop);
  clearTimeout(escalation);
  if (escalation) signalGroup(child.pid, 'SIGKILL');
  signal?.throwIfAborted();
  if (result.code !== 0) log(`exit ${result.code} from ${argv[0]}: ${lastLines(result.stderr)}`);
  return result;
}

function resultOf(child: ChildProcess): Promise<ExecResult> {
  const [stdout, stderr] = [collect(child.stdout), collect(child.stderr)];
  return new Promise((resolve) => {
    child.on('error', (error) => resolve({ code: 1, stdout: '', stderr: messageOf(error) }));
    child.on('close', (code) => resolve({ code: code ?? 1, stdout: stdout(), stderr: stderr() }));
  });
}

/** Returns a function that returns all the text received so far. A chunk may end in the middle of a character. */
function collect(stream: Readable | null): () => string {
  const chunks: Buffer[] = [];
  stream?.on('data', (chunk) => chunks.push(chunk));
  return () => Buffer.concat(chunks).toString();
}

/** Runs a command that must succeed, and returns its standard output. */
export async function run(argv: string[], options: ExecOptions = {}): Promise<string> {
  const result = await exec(argv, options);
  if (result.code !== 0) throw commandFailed(argv, result);
  return result.stdout;
}

export function commandFailed(argv: string[], { code, stdout, stderr }: ExecResult): SlipwayError {
  const evidence = lastLines(stderr.trim() ? stderr : stdout);
  if (/no space left on device/i.test(evidence)) {
    return new SlipwayError('disk-full', `The disk filled up while \`${commandLine(argv)}\` ran.`, {
      evidence,
      fix: 'Free some space, then run the same command: it continues where it stopped.',
    });
  }
  return new SlipwayError('command-failed', `\`${commandLine(argv)}\` failed with exit code ${code}.`, {
    evidence,
    fix: 'Fix the error above, then run the same Slipway command.',
  });
}

export function lastLines(text: string, count = EVIDENCE_LINES): string {
  return text.trim().split('\n').slice(-count).join('\n');
}

/** Finds a binary on PATH, and also in the sbin directories that a normal user's PATH omits. */
export function which(program: string): string | undefined {
  return Bun.which(program, { PATH: `${process.env.PATH}:/usr/local/sbin:/usr/sbin:/sbin` }) ?? undefined;
}

export function signalGroup(pid: number | undefined, name: NodeJS.Signals): void {
  try {
    if (pid) process.kill(-pid, name);
  } catch {
    // The process group has already exited.
  }
}

/**
 * This script kills the process groups in the last line that it read when its input closes, which happens however
 * Slipway exits.
 */
const REAPER = 'while read -r line; do groups=$line; done; for group in $groups; do kill -s TERM -- "-$group"; done';

const groups = new Set<number>();
let reaper: Writable | undefined;

/**
 * Ensures that a child's process group is killed if Slipway is killed, so that no orphan process interferes with the
 * next run. Returns the function to call when the child has exited.
 */
export function killOnExit(group: number): () => void {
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
