import { stripVTControlCharacters } from 'node:util';
import { Running } from '../process.ts';
import { waitFor } from '../wait.ts';

/** A command running in a host. On a terminal, everything that it prints arrives as `stdout`. */
export class HostProcess extends Running {
  private seen = 0;

  constructor(
    argv: string[],
    private readonly inHost: (script: string) => Promise<string>,
    private readonly pidFile: string,
  ) {
    super(argv);
  }

  /** All output so far, without colours and cursor movements. */
  get text() {
    return stripVTControlCharacters(this.stdout + this.stderr).replaceAll('\r', '');
  }

  /** Waits for output. On a terminal, each call searches only after the previous call's match. */
  async waitForText(wanted: string | RegExp) {
    const end = () => {
      const rest = this.text.slice(this.seen);
      const match = typeof wanted === 'string' ? wanted : wanted.exec(rest)?.[0];
      return match !== undefined && rest.includes(match) ? rest.indexOf(match) + match.length : undefined;
    };
    await waitFor(() => this.exited || end() !== undefined).catch(() => {});
    const offset = end();
    if (offset === undefined) throw new Error(`Never printed ${wanted}. The output was:\n${this.text}`);
    // Output on two pipes has no defined order, so the position is not recorded then.
    if (!this.stderr) this.seen += offset;
  }

  /** The process's id inside the host. */
  pid() {
    return waitFor(async () => Number(await this.inHost(`cat ${this.pidFile}`)));
  }

  /** Signals the process, or with `group` its whole process group. Does nothing after the process has exited. */
  async signal(name: NodeJS.Signals, { group = false } = {}) {
    const pid = await this.pid();
    if (!this.exited) await this.inHost(`kill -s ${name} -- ${group ? -pid : pid} || true`);
  }
}
