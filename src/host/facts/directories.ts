import { join, relative } from 'node:path';
import { ROOT_CACHE, ROOT_STATE } from '../paths.ts';
import { type Mount, mountOf, NETWORK_FILE_SYSTEM, parseMounts } from './disks.ts';
import { lineage } from './kernel.ts';
import type { Machine } from './machine.ts';
import type { Directory, DirectoryUse } from './types.ts';

/** What an unprivileged container shows as the owner of its host's files. */
const NOBODY = 65_534;
const WORLD_WRITABLE = 0o002;
const STICKY = 0o1000;

/** The k3s install script uses the second directory if the first is read-only, as on Flatcar. */
export const BIN_DIRECTORIES: [string, string] = ['/usr/local/bin', '/opt/bin'];

/** The directory in which k3s is installed, or would be installed. */
export function k3sBinDirectory(machine: Machine): string {
  return (
    BIN_DIRECTORIES.find((directory) => machine.resolve(`${directory}/k3s`)) ??
    BIN_DIRECTORIES.find((directory) => !isReadOnly(machine, directory)) ??
    BIN_DIRECTORIES[0]
  );
}

export const isReadOnly = (machine: Machine, path: string): boolean =>
  readDirectory(machine, path).options.includes('ro');

/** Every directory that k3s, or Slipway as root, writes to or runs binaries from. */
export function readDirectories(machine: Machine, dataDir: string): Directory[] {
  const uses: [DirectoryUse, ...string[]][] = [
    ['binary', k3sBinDirectory(machine)],
    ['programs', join(dataDir, 'data')],
    ['images', join(dataDir, 'agent/containerd')],
    ['pods', '/var/lib/kubelet/pods'],
    ['volumes', join(ROOT_STATE, 'volumes')],
    ['state', join(dataDir, 'server'), '/etc/rancher/k3s', '/var/lib/cni', '/var/log/pods', '/run/k3s'],
    ['setup', machine.resolve('/run/openrc') ? '/etc/init.d' : '/etc/systemd/system', '/etc/rancher/node', ROOT_CACHE],
    ['setup', machine.env.TMPDIR || '/tmp'],
  ];
  const mounts = mountsOf(machine);
  return uses.flatMap(([use, ...paths]) => paths.map((path) => ({ use, ...readDirectory(machine, path, mounts) })));
}

const mountsOf = (machine: Machine): Mount[] => parseMounts(machine.read('/proc/self/mountinfo') ?? '');

/** Inspects a directory, after resolving links and bind mounts. The directory does not have to exist. */
export function readDirectory(machine: Machine, path: string, mounts = mountsOf(machine)): Omit<Directory, 'use'> {
  const on = (mount?: Mount) => ({
    path,
    mount: mount?.path ?? '/',
    options: (mount?.options ?? []).filter((option) => ['ro', 'noexec', 'nosuid'].includes(option)),
  });
  // Any access to a network mount would block if its server is unreachable.
  const named = mountOf(path, mounts);
  if (named && NETWORK_FILE_SYSTEM.test(named.fsType)) return on(named);

  const ancestors = lineage(path);
  const nearest = ancestors.find(machine.resolve) ?? '/';
  const real = machine.resolve(nearest) ?? '/';
  const next = ancestors[ancestors.indexOf(nearest) - 1];
  const obstacle =
    machine.stat(real)?.isDirectory === false
      ? `${nearest} is not a directory`
      : next && machine.linkTarget(next)
        ? `${next} is a link to ${machine.linkTarget(next)}, which does not exist`
        : undefined;
  const isOpen = (directory: string): boolean => {
    const { uid = 0, mode = 0 } = machine.stat(directory) ?? {};
    return (uid !== 0 && uid !== NOBODY) || (mode & (WORLD_WRITABLE | STICKY)) === WORLD_WRITABLE;
  };
  return {
    ...on(mountOf(join(real, relative(nearest, path)), mounts)),
    obstacle,
    unwritable: machine.isWritable(real) ? undefined : real,
    openToOthers: lineage(real).find(isOpen),
  };
}
