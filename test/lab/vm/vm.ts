import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Host, type RunOptions } from '../host/host.ts';
import { searchPath } from '../host/spec.ts';
import { type Command, quote, Running } from '../process.ts';
import type { Sandbox } from '../sandbox.ts';
import { waitFor } from '../wait.ts';

export type VmOptions = {
  /** Added to the kernel's command line. */
  kernelArguments?: string[];
  /** More of Debian's packages, installed before the first boot. */
  packages?: string[];
  /** A running Docker, with no images. */
  docker?: boolean;
  /** Path in the VM: the file or directory of this machine to copy there before the first boot. */
  copies?: Record<string, string>;
};

const BOOT_MS = 900_000;
const KERNEL_ARGUMENTS = [
  'root=/dev/vda console=ttyS0 quiet net.ifnames=0 no_timer_check',
  // These arguments only reduce the emulator's work.
  'mitigations=off nokaslr init_on_alloc=0 cryptomgr.notests systemd.ssh_auto=no',
  // With two emulated CPUs, the kernel sometimes panics while it patches its own code at boot. It then boots again.
  'panic=1',
];

/** A host on a kernel of its own, under QEMU's software emulation. Commands reach it over SSH. */
export class Vm extends Host {
  override readonly directory: string;
  /** A change takes effect at the next `start` or `reboot`. */
  kernelArguments: string[];
  private qemu?: Running;

  constructor(sandbox: Sandbox, name: string, number: number, options: VmOptions, settings: Record<string, string>) {
    super(sandbox, { name, number, options: { docker: options.docker } }, settings);
    this.directory = join(sandbox.directory, 'vms', name);
    this.kernelArguments = options.kernelArguments ?? [];
  }

  private ssh(...args: string[]) {
    const options = `BatchMode=yes ConnectTimeout=60 IdentitiesOnly=yes LogLevel=ERROR StrictHostKeyChecking=no
      UserKnownHostsFile=/dev/null ControlPath=/run/ssh-${this.name}`.split(/\s+/);
    const key = join(this.directory, 'key');
    return ['ssh', '-F', 'none', '-i', key, ...options.map((option) => `-o${option}`), `root@${this.address}`, ...args];
  }

  override commandLine(command: Command, options: RunOptions = {}) {
    const { cwd, variables, argv } = this.invocation(command, options);
    const remote = ['exec', 'env', '-i', '-C', cwd, `PATH=${searchPath}`, ...variables, ...argv];
    return this.sandbox.enter(this.ssh(remote.map(quote).join(' ')));
  }

  /** What the kernel and systemd have printed since the power came on. */
  console() {
    return readFile(join(this.directory, 'console.log'), 'utf8');
  }

  /** Powers the VM on, and waits until it accepts commands. */
  override async start() {
    const { number, options } = this.record;
    const tap = `tap${number}`;
    await this.sandbox.must(`ip link show ${tap} || ip tuntap add ${tap} mode tap; ip link set ${tap} master br0 up`);
    const qemu = new Running(
      this.sandbox.enter([
        ...[
          'env',
          '-C',
          this.directory,
          'qemu-system-x86_64',
          '-nodefaults',
          '-display',
          'none',
          '-pidfile',
          'qemu.pid',
        ],
        ...['-accel', 'tcg,thread=multi', '-cpu', 'Westmere', '-smp', '2', '-m', '6144', '-serial', 'file:console.log'],
        ...[
          '-kernel',
          'vmlinuz',
          '-initrd',
          'initrd',
          '-append',
          [...KERNEL_ARGUMENTS, ...this.kernelArguments].join(' '),
        ],
        // A power cut loses only the VM's memory, so nothing has to be flushed to this machine's disk.
        ...['-drive', 'file=disk.raw,format=raw,if=virtio,cache=unsafe', '-device', 'virtio-rng-pci'],
        ...['-netdev', `tap,id=net,ifname=${tap},script=no,downscript=no`],
        ...['-device', `virtio-net-pci,netdev=net,romfile=,mac=02:00:0a:4d:01:${number.toString(16).padStart(2, '0')}`],
      ]),
    );
    this.qemu = qemu;
    // All commands share one connection, because a handshake takes seconds here.
    const connect = `rm -f /run/ssh-${this.name}; ${this.ssh('-fNM').map(quote).join(' ')} </dev/null &>/dev/null`;
    await waitFor(async () => qemu.exited || (await this.sandbox.run(connect)).code === 0, {
      what: `${this.name} to boot (see ${this.directory}/console.log)`,
      timeoutMs: BOOT_MS,
    });
    if (qemu.exited) throw new Error(`${this.name} did not boot: ${qemu.stderr}${await this.console()}`);
    if (options.docker) await waitFor(() => this.must('systemctl is-active docker'), { timeoutMs: BOOT_MS });
  }

  /** Cuts the power. What the VM's kernel has not yet written to the disk is lost. */
  override async stop() {
    if (!this.qemu) return;
    if (!this.qemu.exited) await this.sandbox.run(`kill -KILL "$(cat ${quote(this.directory)}/qemu.pid)"`);
    await this.qemu.done;
    this.qemu = undefined;
    await this.sandbox.run(this.ssh('-O', 'exit'));
  }

  /** Lets systemd stop every unit and turn the power off. */
  async shutDown() {
    await this.must('systemd-run --quiet --no-block systemctl poweroff');
    await waitFor(() => this.qemu?.exited, { what: `${this.name} to shut down`, timeoutMs: BOOT_MS });
    await this.stop();
  }

  /** This is a clean reboot, unlike a host's. For a power cut, use `stop` and `start`. */
  override async reboot() {
    await this.shutDown();
    await this.start();
  }

  override async destroy() {
    await this.stop();
    await rm(this.directory, { recursive: true });
  }
}
