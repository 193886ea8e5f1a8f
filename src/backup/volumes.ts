import { lstat, open, realpath, rename } from 'node:fs/promises';
import { dirname, join, relative, resolve } from 'node:path';
import type { LocalCluster } from '../distros/distro.ts';
import type { K3sOptions } from '../distros/k3s/in-force.ts';
import { usageError } from '../engine/errors.ts';
import { removeTree } from '../host/delete.ts';
import { run } from '../host/exec.ts';
import { lineage } from '../host/facts/kernel.ts';
import { exists, ifPresent, makeFolder, namesIn } from '../host/files.ts';
import { flushFileSystems } from '../host/move.ts';
import { volumeFolder } from '../host/paths.ts';
import { resolveSettings } from '../settings/resolve.ts';
import type { Backup } from './format.ts';

/** In a volume folder: what a restore has replaced, and what it is unpacking. */
export const SET_ASIDE = 'before-restore';
const UNPACKING = '.slipway-restoring';

/** Where a new file may be run as root, or give access to the host. */
const SYSTEM = /^\/(etc|usr|s?bin|lib\w*|boot|dev|proc|sys|run|root|var\/spool)(\/|$)|\/\./;

/** Where a server with these options may keep volumes: Slipway's directory, k3s's default, and the configured one. */
export function volumeRoots(dataDir: string, options: K3sOptions): [string, string, string] {
  const own = volumeFolder('k3s');
  return [own, join(dataDir, 'storage'), resolve('/', options.get('default-local-storage-path')?.at(-1) ?? own)];
}

/** Those of them that hold any. */
export async function volumeFolders({ settings }: LocalCluster, options: K3sOptions): Promise<string[]> {
  const folders = [...new Set(volumeRoots(settings.dataDir, options))];
  const entries = await Promise.all(folders.map(volumesIn));
  return folders.filter((_, index) => entries[index]?.length);
}

/** Whoever owns a backup can write any path into it. `hostsOwn` are the volume roots by this host's own options. */
export async function requireVolumeFolders({ k3s, settings }: Backup, hostsOwn: string[]): Promise<void> {
  const { dataDir } = resolveSettings({}, settings);
  const [own, byDefault, configured] = volumeRoots(dataDir, new Map(Object.entries(k3s?.options ?? {})));
  const findProblem = async (folder: string): Promise<string | undefined> => {
    let real = folder;
    for (const path of lineage(folder).reverse()) {
      const entry = await ifPresent(lstat(path));
      if (entry?.isSymbolicLink() && entry.uid !== 0) return `${path} is a link that root did not make`;
      if (entry) real = join((await ifPresent(realpath(path))) ?? path, relative(path, folder));
    }
    if (hostsOwn.includes(folder)) return undefined;
    if (![own, byDefault, configured].includes(folder)) return 'its server kept no volumes there';
    if (folder !== byDefault && SYSTEM.test(real)) return 'that is a system or hidden directory';
    // A restore that was killed has moved some of the backup's entries in already.
    if (await exists(join(folder, UNPACKING))) return undefined;
    const other = (await volumesIn(folder)).find((entry) => !entry.startsWith('pvc-'));
    return other && `that holds ${other}, which is not a volume`;
  };
  for (const folder of k3s?.volumeFolders ?? []) {
    const problem = await findProblem(folder);
    if (!problem) continue;
    throw usageError(
      'restore-volume-path',
      `The backup would put volumes in ${folder}, but ${problem}. Nothing was changed.`,
      'If you trust the backup, make that a directory, and set default-local-storage-path to it in /etc/rancher/k3s/config.yaml.',
    );
  }
}

/** By the system's tar, which keeps owners, links, holes and extended attributes. */
export async function packVolumes(folder: string, file: string, signal: AbortSignal): Promise<void> {
  const input = (await volumesIn(folder)).map((entry) => `./${entry}\n`).join('');
  const output = await open(file, 'w', 0o600);
  try {
    await run([...(await tar(signal)), '-c', '-f', '-', '-C', folder, '-T', '-'], {
      input,
      stdoutFd: output.fd,
      signal,
    });
  } catch (error) {
    // tar tells of a full disk only by a short write. Another write has the system name the cause.
    if (!signal.aborted) await output.appendFile(Buffer.alloc(64 * 1024));
    throw error;
  } finally {
    await output.close();
  }
}

/** Beside the volumes, so that a full disk shows before anything is replaced, and each then moves in by a rename. */
export async function unpackVolumes(file: string, folder: string, signal: AbortSignal): Promise<void> {
  await dropUnpacked(folder);
  await makeFolder(dirname(folder));
  await makeFolder(join(folder, UNPACKING), { mode: 0o700 });
  await run([...(await tar(signal)), '-x', '-p', '-f', file, '-C', join(folder, UNPACKING)], { signal });
  // Each then replaces a volume by a rename, which a power cut must not leave with empty files.
  await flushFileSystems([folder], signal);
}

/** Says where the volumes that it replaces go, before it moves the first. */
export async function moveVolumesIn(folder: string, stamp: string, say: (text: string) => void): Promise<void> {
  const aside = join(folder, `${SET_ASIDE}-${stamp}`);
  // An entry with one of Slipway's own names could be a link, through which the replaced volumes would then move.
  for (const entry of await volumesIn(join(folder, UNPACKING))) {
    if (await exists(join(folder, entry))) {
      if (!(await exists(aside))) say(`The volumes that are replaced are kept in ${aside}.`);
      await makeFolder(aside, { mode: 0o700 });
      await rename(join(folder, entry), join(aside, entry));
    }
    await rename(join(folder, UNPACKING, entry), join(folder, entry));
  }
}

export function dropUnpacked(folder: string): Promise<void> {
  return removeTree(join(folder, UNPACKING), 'reserved');
}

async function volumesIn(folder: string): Promise<string[]> {
  const entries = await namesIn(folder);
  return entries.filter((entry) => !['lost+found', UNPACKING].includes(entry) && !entry.startsWith(SET_ASIDE));
}

/** BusyBox's tar has no options for holes and attributes. */
async function tar(signal: AbortSignal): Promise<string[]> {
  const isGnu = (await run(['tar', '--version'], { signal })).includes('GNU tar');
  return ['tar', '--numeric-owner', ...(isGnu ? ['--sparse', '--xattrs', '--xattrs-include=*'] : [])];
}
