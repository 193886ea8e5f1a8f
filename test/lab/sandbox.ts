import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { join } from 'node:path';
import { labSource, labsRoot } from './paths.ts';
import { type Command, must, run, stdoutOrThrow, toArgv } from './process.ts';
import { waitFor } from './wait.ts';

const keeper = join(labSource, 'keeper.sh');

export function checkName(name: string) {
  if (!/^[a-z0-9][a-z0-9-]{0,39}$/i.test(name)) {
    throw new Error(`"${name}" cannot name a lab or a host: use up to 40 letters, digits and hyphens`);
  }
  return name;
}

/** Removes what killed labs left behind, and returns their directories. Live labs are not touched. */
export const sweep = async () => (await must(['bash', keeper, 'sweep', labsRoot])).split('\n').filter(Boolean);

/** The PID, mount and network namespaces that contain one lab: its bridge, its services and its hosts. */
export class Sandbox {
  readonly directory: string;

  private constructor(
    readonly name: string,
    readonly pid: number,
    // This reference keeps open the pipe that ties the lab to this process.
    readonly keeperProcess?: unknown,
  ) {
    this.directory = join(labsRoot, name);
  }

  /** A named sandbox runs until it is closed. Any other also stops when this process exits or is killed. */
  static async create(keptAs?: string) {
    const name = checkName(keptAs ?? `run-${randomBytes(4).toString('hex')}`);
    const directory = join(labsRoot, name);
    await mkdir(labsRoot, { recursive: true });
    await sweep();
    if (existsSync(directory)) throw new Error(`The lab "${name}" is already up`);
    const child = spawn('bash', [keeper, 'keep', directory, keptAs ? 'detached' : 'tied'], {
      detached: true,
      cwd: '/',
    });
    const pid = await new Promise<number>((resolve, reject) => {
      let problem = '';
      child.stderr.on('data', (text) => {
        problem += text;
      });
      child.stdout.once('data', (line) => resolve(Number(String(line))));
      child.once('close', () => reject(new Error(`The lab did not start: ${problem}`)));
    });
    child.stdout.destroy();
    child.stderr.destroy();
    (child.stdin as Socket).unref?.();
    child.unref();
    await writeFile(join(directory, 'pid'), String(pid));
    return new Sandbox(name, pid, child);
  }

  static async attach(name: string) {
    await sweep();
    const pidFile = join(labsRoot, checkName(name), 'pid');
    if (!existsSync(pidFile)) throw new Error(`No lab named "${name}" is up`);
    return new Sandbox(name, Number(await readFile(pidFile, 'utf8')));
  }

  /** The command line that runs `command` on the bridge, at 10.77.0.1, with this machine's files. */
  enter(command: Command) {
    return ['nsenter', `--target=${this.pid}`, '--pid', '--mount', '--net', ...toArgv(command)];
  }

  run(command: Command) {
    return run(this.enter(command));
  }

  async must(command: Command) {
    return stdoutOrThrow(command, await this.run(command));
  }

  async close() {
    if (!existsSync(this.directory)) return;
    await run(`kill -KILL ${this.pid}`);
    await waitFor(async () => (await sweep()) && !existsSync(this.directory), { what: `the lab ${this.name} to go` });
  }
}
