import * as fs from 'node:fs';
import * as os from 'node:os';
import { type ExecResult, exec, which } from '../exec.ts';
import { isRoot, stateDirectory } from '../paths.ts';
import { thisArch, thisOs } from '../platform.ts';
import { invokingUser } from '../user.ts';
import type { Address, Disk, User } from './types.ts';

export const MB = 2 ** 20;

type Space = Pick<Disk, 'totalMb' | 'freeMb' | 'inodes'>;

/** Everything that detection can read from a host. No method throws: a value that cannot be read is undefined. */
export interface Machine {
  os: 'linux' | 'darwin';
  arch: 'amd64' | 'arm64';
  hostname: string;
  kernelRelease: string;
  env: Record<string, string | undefined>;
  isRoot: boolean;
  groups: number[];
  user: User;
  stateDirectory: string;
  cpus: number;
  memoryMb(): Promise<number>;
  addresses(): Address[];
  read(path: string): string | undefined;
  list(directory: string): string[];
  /** The path with its links followed, if it exists. */
  resolve(path: string): string | undefined;
  linkTarget(path: string): string | undefined;
  isWritable(path: string): boolean;
  stat(path: string): { uid: number; mode: number; isDirectory: boolean } | undefined;
  /** The space in the file system that contains a directory, or inside a sparse disk image. */
  space(path: string): Space | undefined;
  has(program: string): boolean;
  /** Returns undefined if the command is not installed, or if it times out. */
  run(argv: string[], deadlineMs?: number): Promise<ExecResult | undefined>;
}

export function thisMachine(): Machine {
  return {
    os: thisOs(),
    arch: thisArch(),
    hostname: os.hostname(),
    kernelRelease: os.release(),
    env: process.env,
    isRoot: isRoot(),
    groups: process.getgroups?.() ?? [],
    user: invokingUser(),
    stateDirectory: stateDirectory(),
    cpus: os.availableParallelism(),
    memoryMb: async () => Math.round((await totalMemory()) / MB),
    addresses: () =>
      Object.entries(attempt(os.networkInterfaces) ?? {}).flatMap(([name, addresses = []]) =>
        addresses
          .filter(({ internal }) => !internal)
          .map(({ address, cidr }) => ({
            // An alias such as eth0:1 is not a separate interface.
            interface: name.replace(/:.*/, ''),
            address,
            prefix: Number(cidr?.split('/')[1] ?? 32),
          })),
      ),
    read: (path) => attempt(() => fs.readFileSync(path, 'utf8')),
    list: (directory) => attempt(() => fs.readdirSync(directory)) ?? [],
    resolve: (path) => attempt(() => fs.realpathSync(path)),
    linkTarget: (path) => attempt(() => fs.readlinkSync(path)),
    isWritable: (path) => attempt(() => fs.accessSync(path, fs.constants.W_OK) ?? true) ?? false,
    stat(path) {
      const found = attempt(() => fs.statSync(path));
      return found && { uid: found.uid, mode: found.mode, isDirectory: found.isDirectory() };
    },
    space: (path) => attempt(() => spaceAt(path)),
    has: (program) => which(program) !== undefined,
    async run([program = '', ...args], deadlineMs = 2_000) {
      const path = which(program);
      if (!path) return undefined;
      const options = { signal: AbortSignal.timeout(deadlineMs), env: { LC_ALL: 'C' } };
      return exec([path, ...args], options).catch(() => undefined);
    },
  };
}

/** On Linux this reads /proc/meminfo, because loading the library would be a large part of the detection time. */
async function totalMemory(): Promise<number> {
  const kilobytes = /^MemTotal:\s*(\d+)/m.exec(attempt(() => fs.readFileSync('/proc/meminfo', 'utf8')) ?? '')?.[1];
  return kilobytes ? Number(kilobytes) * 1024 : (await (await import('systeminformation')).mem()).total;
}

function spaceAt(path: string): Space {
  const inMb = (total: number, free: number) => ({ totalMb: Math.round(total / MB), freeMb: Math.floor(free / MB) });
  const file = fs.statSync(path);
  if (file.isFile()) return inMb(file.size, Math.max(0, file.size - file.blocks * 512));
  const { blocks, bavail, bsize, files, ffree } = fs.statfsSync(path);
  return {
    ...inMb(blocks * bsize, bavail * bsize),
    inodes: files > 0 && ffree >= 0 ? { total: files, free: ffree } : undefined,
  };
}

function attempt<T>(ask: () => T): T | undefined {
  try {
    return ask();
  } catch {
    return undefined;
  }
}

export const words = (text = ''): string[] => text.split(/\s+/).filter(Boolean);

/** The words of each line that has any. */
export const rows = (text = ''): string[][] =>
  text
    .split('\n')
    .map((line) => words(line))
    .filter((row) => row.length > 0);
