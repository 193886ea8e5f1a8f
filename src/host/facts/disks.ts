import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { lineage } from './kernel.ts';
import type { Machine } from './machine.ts';
import type { ContainerRuntime, Disk, HostFacts } from './types.ts';

export interface Mount {
  /** The mount point. */
  path: string;
  /** The file system, as MAJOR:MINOR, and the directory of it that is mounted. */
  device: string;
  root: string;
  fsType: string;
  /** The mount options, plus `ro` if the underlying file system has become read-only. */
  options: string[];
}

/** Parses /proc/PID/mountinfo and keeps its order: of two mounts on one path, the later one is on top. */
export function parseMounts(text: string): Mount[] {
  return text.split('\n').flatMap((line) => {
    const fields = line.split(' ');
    const separator = fields.indexOf('-', 6);
    if (separator < 0) return [];
    const field = (index: number): string =>
      (fields[index] ?? '').replace(/\\([0-3][0-7]{2})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8)));
    const options = new Set([...field(5).split(','), ...(/^ro(,|$)/.test(field(separator + 3)) ? ['ro'] : [])]);
    return [{ path: field(4), device: field(2), root: field(3), fsType: field(separator + 1), options: [...options] }];
  });
}

/** Empty on macOS. */
export async function readMounts(): Promise<Mount[]> {
  return process.platform === 'linux' ? parseMounts(await readFile('/proc/self/mountinfo', 'utf8')) : [];
}

export function isWithin(path: string, directory: string): boolean {
  return path === directory || path.startsWith(directory.endsWith('/') ? directory : `${directory}/`);
}

/** Returns the mount that contains a path. The links in the path must already be resolved. */
export function mountOf(path: string, mounts: Mount[]): Mount | undefined {
  return mounts
    .filter((mount) => isWithin(path, mount.path))
    .sort((a, b) => a.path.length - b.path.length)
    .at(-1);
}

export const NETWORK_FILE_SYSTEM = /^(nfs\d?|cifs|smb3?|9p|drvfs|vboxsf|fuse\.(sshfs|glusterfs))$/;

/** Docker Desktop's sparse disk image, under the user's home: on macOS, and on Linux. */
const DESKTOP_IMAGES = [
  'Library/Containers/com.docker.docker/Data/vms/0/data/Docker.raw',
  '.docker/desktop/vms/0/data/Docker.raw',
];

export function readDisks(machine: Machine, dataDir: string, runtime?: ContainerRuntime): HostFacts['disks'] {
  const mounts = parseMounts(machine.read('/proc/self/mountinfo') ?? '');

  const diskOf = (path: string, deepest = path): Disk => {
    // Any access to a network mount would block if its server is unreachable.
    const named = mountOf(deepest, mounts);
    if (named && NETWORK_FILE_SYSTEM.test(named.fsType)) return { path, mount: named.path, fsType: named.fsType };
    const existing = lineage(deepest).map(machine.resolve).find(Boolean) ?? '/';
    const mount = mountOf(existing, mounts);
    return { path, mount: mount?.path ?? '/', fsType: mount?.fsType ?? 'unknown', ...machine.space(existing) };
  };

  const vmDisk = (path: string): Disk => {
    const images = DESKTOP_IMAGES.map((image) => join(machine.user.home, image));
    const image = runtime?.desktop ? images.find(machine.resolve) : undefined;
    return { path, mount: image ?? path, fsType: 'vm', ...(image && machine.space(image)) };
  };

  return {
    data: diskOf(dataDir, join(dataDir, 'agent/containerd')),
    volumes: diskOf(join(machine.stateDirectory, 'volumes')),
    runtime: runtime?.dataRoot ? (runtime.inVm ? vmDisk : diskOf)(runtime.dataRoot) : undefined,
  };
}

export async function withFileTypes(machine: Machine, disk: Disk): Promise<Disk> {
  const info = disk.fsType === 'xfs' ? await machine.run(['xfs_info', disk.mount]) : undefined;
  return /\bftype=0/.test(info?.stdout ?? '') ? { ...disk, lacksFileTypes: true } : disk;
}
