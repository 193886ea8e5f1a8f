import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { kubernetesDirectory } from '../build/tools.ts';
import { slipwayBinary } from '../paths.ts';
import { type Command, quote, stdoutOrThrow, toArgv } from '../process.ts';
import type { Sandbox } from '../sandbox.ts';
import { waitFor } from '../wait.ts';
import { plugIn, unplug } from './network.ts';
import { HostProcess } from './process.ts';
import type { HostOptions } from './spec.ts';

export type RunOptions = {
  /** root (the default), dev (sudo without a password), guest (no sudo), or a user that the test created. */
  user?: string;
  /** An undefined value leaves the variable unset. */
  env?: Record<string, string | undefined>;
  input?: string | Uint8Array;
  /** The user's home by default. */
  cwd?: string;
  /** Run on a terminal of 120 by 40. Without it, there is no /dev/tty. */
  tty?: boolean;
};

export type HostRecord = { name: string; number: number; options: HostOptions };

/**
 * With cgroup v2, a group that has processes cannot delegate controllers to its subgroups. So commands must not join a
 * host's top group, as they would by default. They join the group that systemd creates for itself.
 */
const runcExec = ['runc', 'exec', ...(existsSync('/sys/fs/cgroup/cgroup.controllers') ? ['--cgroup=init.scope'] : [])];

export class Host {
  readonly name: string;
  readonly address: string;
  readonly directory: string;
  /** The compiled binary under test, as the host sees it. */
  readonly slipwayPath = `/opt/lab/dist/${basename(slipwayBinary)}`;

  constructor(
    protected readonly sandbox: Sandbox,
    protected readonly record: HostRecord,
    private readonly settings: Record<string, string>,
  ) {
    this.name = record.name;
    this.address = `10.77.0.${record.number}`;
    this.directory = join(sandbox.directory, 'hosts', record.name);
  }

  /** How `command` starts inside the host. */
  protected invocation(command: Command, { user = 'root', env, cwd }: RunOptions) {
    const home = user === 'root' ? '/root' : `/home/${user}`;
    const variables = Object.entries({ HOME: home, USER: user, LOGNAME: user, SHELL: '/bin/bash', ...env });
    const asUser = user === 'root' ? [] : ['/usr/bin/setpriv', `--reuid=${user}`, `--regid=${user}`, '--init-groups'];
    return {
      cwd: cwd ?? home,
      variables: variables.flatMap(([key, value]) => (value === undefined ? [] : [`${key}=${value}`])),
      argv: [...asUser, ...toArgv(command)],
    };
  }

  /** The command line, for this machine, that runs `command` in the host. */
  commandLine(command: Command, options: RunOptions = {}, runcFlags: string[] = []) {
    const { cwd, variables, argv } = this.invocation(command, options);
    const flags = [`--cwd=${cwd}`, ...runcFlags, ...variables.flatMap((variable) => ['--env', variable])];
    return this.sandbox.enter([...runcExec, ...flags, this.name, ...argv]);
  }

  /** Starts a command and returns at once. Without `input`, its standard input stays open for `type`. */
  spawn(command: Command, options: RunOptions = {}) {
    const pidFile = `/run/lab/pids/${randomUUID()}`;
    let argv = ['/bin/sh', '-c', 'echo $$ >"$0"; exec "$@"', pidFile, ...toArgv(command)];
    if (options.tty) {
      argv = ['script', '-qefc', `stty cols 120 rows 40; exec ${argv.map(quote).join(' ')}`, '/dev/null'];
    }
    const env = { TERM: options.tty ? 'xterm-256color' : undefined, ...options.env };
    const running = new HostProcess(
      this.commandLine(argv, { ...options, env }),
      (script) => this.must(script),
      pidFile,
    );
    if (options.input !== undefined) {
      running.type(options.input);
      if (!options.tty) running.endInput();
    }
    return running;
  }

  run(command: Command, options: RunOptions = {}) {
    return this.spawn(command, { input: '', ...options }).done;
  }

  /** Returns standard output, and throws unless the command exits with 0. */
  async must(command: Command, options?: RunOptions) {
    return stdoutOrThrow(command, await this.run(command, options));
  }

  /** Writes a file as `user`, and creates its directory. */
  async write(path: string, content: string | Uint8Array, { mode = 0o644, user = 'root' } = {}) {
    const script = 'mkdir -p "$(dirname "$1")" && cat >"$1" && chmod "$2" "$1"';
    await this.must(['sh', '-c', script, 'write', path, mode.toString(8)], { input: content, user });
  }

  read(path: string) {
    return this.must(['cat', path]);
  }

  async exists(path: string) {
    return (await this.run(['test', '-e', path])).code === 0;
  }

  /** Runs the compiled binary with the lab's settings. Values in `env` take precedence. */
  slipway(args: string[], options: RunOptions = {}) {
    return this.spawnSlipway(args, { input: '', ...options }).done;
  }

  spawnSlipway(args: string[], options: RunOptions = {}) {
    return this.spawn([this.slipwayPath, ...args], { ...options, env: { ...this.settings, ...options.env } });
  }

  /** Returns kubectl's output, and throws if it fails. Uses the user's own kubeconfig, else the one of k3s. */
  kubectl(args: string[], { kubeconfig, ...options }: RunOptions & { kubeconfig?: string } = {}) {
    const script = `[ -n "$KUBECONFIG" ] || [ -s ~/.kube/config ] || export KUBECONFIG=/etc/rancher/k3s/k3s.yaml
      exec ${kubernetesDirectory()}/kubectl --cache-dir="/run/lab/pids/kubectl-$USER" "$@"`;
    const env = { KUBECONFIG: kubeconfig, ...options.env };
    return this.must(['bash', '-c', script, 'kubectl', ...args], { ...options, env });
  }

  /** Powers the host on, and waits until its units have started. */
  async start() {
    const { name, number, options } = this.record;
    await this.sandbox.must(`${plugIn(name, number, options)}
      cd ${quote(this.directory)}
      runc run --detach --no-new-keyring ${name} </dev/null >console.log 2>&1 || { cat console.log >&2; exit 1; }`);
    await waitFor(() => this.sandbox.must([...runcExec, name, 'echo']), { what: `systemd to start in ${name}` });
    const prepare = 'mkdir -p /run/lab; mkdir -m 1777 /run/lab/pids; /opt/lab/bin/prepare-for-kubelet';
    await this.sandbox.must([...runcExec, name, 'sh', '-ec', prepare]);
    const units = options.docker ? 'ssh docker' : 'ssh';
    await waitFor(() => this.must(`for unit in ${units}; do systemctl is-active $unit; done`), {
      what: `${name} to boot`,
    });
    await this.must(['/opt/lab/bin/pose-as-vm']);
  }

  /** Cuts the power. The disk is kept. */
  async stop() {
    await this.sandbox.must(`runc delete --force ${this.name}\n${unplug(this.name, this.record.number)}`);
  }

  async reboot() {
    await this.stop();
    await this.start();
  }

  async destroy() {
    await this.stop();
    await this.sandbox.must(['umount', join(this.directory, 'rootfs')]);
    await rm(this.directory, { recursive: true });
  }
}
