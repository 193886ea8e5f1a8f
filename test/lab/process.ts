import { type ChildProcessWithoutNullStreams, spawn } from 'node:child_process';

export type Result = { code: number; stdout: string; stderr: string };

export const quote = (word: string) => `'${word.replaceAll("'", `'\\''`)}'`;

/** A string is a bash script that stops at its first failing command. An array is a binary with its arguments. */
export type Command = string | string[];
export const toArgv = (command: Command) => (typeof command === 'string' ? ['bash', '-ec', command] : command);

/** A running process, and what it has printed so far. */
export class Running {
  stdout = '';
  stderr = '';
  exited = false;
  readonly done: Promise<Result>;
  protected readonly child: ChildProcessWithoutNullStreams;

  constructor(command: Command) {
    const [program, ...args] = toArgv(command);
    this.child = spawn(program, args);
    for (const stream of ['stdout', 'stderr'] as const) {
      this.child[stream].setEncoding('utf8').on('data', (text) => {
        this[stream] += text;
      });
    }
    // A process may exit without reading its input.
    this.child.stdin.on('error', () => {});
    this.done = new Promise((resolve) => {
      const finish = (code: number, problem = '') => {
        this.exited = true;
        resolve({ code, stdout: this.stdout, stderr: this.stderr + problem });
      };
      this.child.on('error', (error) => finish(127, error.message));
      this.child.on('close', (code) => finish(code ?? 137));
    });
  }

  type(text: string | Uint8Array) {
    this.child.stdin.write(text);
  }

  endInput() {
    this.child.stdin.end();
  }
}

export function stdoutOrThrow(what: Command, { code, stdout, stderr }: Result) {
  if (code !== 0) throw new Error(`${[what].flat().join(' ')}\nexited with ${code}\n${stdout.slice(-4000)}${stderr}`);
  return stdout;
}

/** Runs a command on this machine, outside any lab. */
export function run(command: Command, input?: string | Uint8Array) {
  const running = new Running(command);
  if (input) running.type(input);
  running.endInput();
  return running.done;
}

export const must = async (command: Command, input?: string | Uint8Array) =>
  stdoutOrThrow(command, await run(command, input));
