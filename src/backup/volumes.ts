import { lstat, open, realpath, rename } from 'node:fs/promises';
import { basename, dirname, join, relative, resolve } from 'node:path';
import type { K3sOptions } from '../distros/k3s/in-force.ts';
import { usageError } from '../engine/errors.ts';
import { removeTree } from '../host/delete.ts';
import { run } from '../host/exec.ts';
import { isWithin } from '../host/facts/disks.ts';
import { lineage } from '../host/facts/kernel.ts';
import { exists, ifPresent, makeDirectory, namesIn } from '../host/files.ts';
import { flushFileSystems } from '../host/move.ts';
import { volumeDirectory } from '../host/paths.ts';
import { missingAmong } from '../kept-data/missing.ts';
import { LOCAL_PATH, nodeOf, PROVISIONED_BY, pathOf } from '../kept-data/volumes.ts';
import type { Volume } from '../kube/objects.ts';
import { resolveSettings } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import type { Backup, K3sBackup } from './format.ts';

/** Names in a volume directory, for the data that a restore has replaced and the data that it is unpacking. */
export const SET_ASIDE = 'before-restore';
const UNPACKING = '.slipway-restoring';
export const VOLUME_OPTION = 'default-local-storage-path';

/** Paths where a new file could be run as root, or could give access to the host. */
const SYSTEM = /^\/(etc|usr|s?bin|lib\w*|boot|dev|proc|sys|run|root|var\/spool)(\/|$)|\/\./;

/** The volumes in one directory, by their names. */
export interface VolumeSet {
  directory: string;
  entries: string[];
}

export const pathsOf = (sets: VolumeSet[]): string[] =>
  sets.flatMap(({ directory, entries }) => entries.map((entry) => join(directory, entry)));

/** Where a server with these options may keep volumes: Slipway's directory, k3s's default, and the configured one. */
export function volumeRoots(dataDir: string, options: K3sOptions): [string, string, string] {
  const own = volumeDirectory('k3s');
  return [own, join(dataDir, 'storage'), resolve('/', options.get(VOLUME_OPTION)?.at(-1) ?? own)];
}

/**
 * Returns the volume roots that contain volumes, with the entries to back up in each. A directory that the user chose
 * may also contain other files, even k3s's data, which a restore must not replace. `live` are the cluster's PVs, if the
 * API is reachable.
 */
export async function volumesToPack(
  { dataDir, nodeName }: Pick<Settings, 'dataDir' | 'nodeName'>,
  options: K3sOptions,
  live: Volume[],
  say: (text: string, lackingClaim?: string) => void,
): Promise<VolumeSet[]> {
  const roots = volumeRoots(dataDir, options);
  const here = live.filter((volume) => (nodeOf(volume) ?? nodeName) === nodeName);
  const isVolume = (path: string): boolean =>
    !roots.slice(0, 2).some((root) => isWithin(root, path)) &&
    (basename(path).startsWith('pvc-') || here.some((volume) => isWithin(pathOf(volume) ?? '', path)));
  const found: VolumeSet[] = [];
  for (const directory of new Set(roots)) {
    const all = await volumesIn(directory);
    const entries = roots.indexOf(directory) < 2 ? all : all.filter((entry) => isVolume(join(directory, entry)));
    const others = all.filter((entry) => !entries.includes(entry));
    if (others.length > 0)
      say(`The backup skips the entries in ${directory} that are not volumes: ${others.join(', ')}.`);
    if (entries.length > 0) found.push({ directory, entries });
  }
  const elsewhere = here
    .filter(({ metadata }) => metadata.annotations?.[PROVISIONED_BY] === LOCAL_PATH)
    .flatMap((volume) => pathOf(volume) ?? [])
    .filter((path) => !roots.some((root) => isWithin(path, root)));
  if (elsewhere.length > 0)
    say(
      `The backup does not include these volumes, which are outside ${roots[2]}. Copy them yourself: ${elsewhere.join(', ')}.`,
    );
  for (const { claim, path, isProvisioned } of await missingAmong(here))
    if (isProvisioned)
      say(`The backup does not include the PVC ${claim}, because ${path} does not exist. Is its disk mounted?`, claim);
  return found;
}

/**
 * The paths are checked because the owner of a backup can write any path into it. `hostsOwn` are the volume roots
 * according to this host's own options.
 */
export async function requireVolumeDirectories(
  { k3s, settings }: Pick<Backup, 'settings'> & { k3s?: Pick<K3sBackup, 'options' | 'volumeFolders'> },
  hostsOwn: string[],
): Promise<void> {
  const { dataDir } = resolveSettings({}, settings);
  const [own, byDefault, configured] = volumeRoots(dataDir, new Map(Object.entries(k3s?.options ?? {})));
  const findProblem = async (directory: string): Promise<string | undefined> => {
    let real = directory;
    for (const path of lineage(directory).reverse()) {
      const entry = await ifPresent(lstat(path));
      if (entry?.isSymbolicLink() && entry.uid !== 0) return `${path} is a symlink that root does not own`;
      if (entry) real = join((await ifPresent(realpath(path))) ?? path, relative(path, directory));
    }
    if (hostsOwn.includes(directory)) return undefined;
    if (![own, byDefault, configured].includes(directory)) return 'the backed-up server did not store volumes there';
    if (directory !== byDefault && SYSTEM.test(real)) return 'that is a system or hidden directory';
    // A restore that was killed has already moved some of the backup's entries into this directory.
    if (await exists(join(directory, UNPACKING))) return undefined;
    const other = (await volumesIn(directory)).find((entry) => !entry.startsWith('pvc-'));
    return other && `that directory contains ${other}, which is not a volume`;
  };
  for (const directory of k3s?.volumeFolders ?? []) {
    const problem = await findProblem(directory);
    if (!problem) continue;
    throw usageError(
      'restore-volume-path',
      `The backup would put volumes in ${directory}, but ${problem}. Nothing was changed.`,
      'If you trust the backup, create that path as a directory, and set default-local-storage-path to it in /etc/rancher/k3s/config.yaml.',
    );
  }
}

/**
 * Uses the system's tar, which preserves owners, links, sparse files and extended attributes. It deletes the copy as it
 * reads it, to save disk space.
 */
export async function packVolumes(copy: string, file: string, signal: AbortSignal): Promise<void> {
  const { argv, isGnu, separator, namesIn: listed } = await findTar(signal);
  const input = (await namesIn(copy)).map((entry) => `./${entry}${separator}`).join('');
  const output = await open(file, 'w', 0o600);
  try {
    await run([...argv, '-c', '-f', '-', '-C', copy, ...(isGnu ? ['--remove-files'] : []), ...listed('-')], {
      input,
      stdoutFd: output.fd,
      signal,
    });
  } catch (error) {
    // tar reports a full disk only as a short write. Writing again makes the system report the real error.
    if (!signal.aborted) await output.appendFile(Buffer.alloc(64 * 1024));
    throw error;
  } finally {
    await output.close();
  }
}

export async function extractVolumes(file: string, into: string, signal: AbortSignal): Promise<void> {
  await run([...(await findTar(signal)).argv, '-x', '-p', '-f', file, '-C', into], { signal });
}

/**
 * Unpacks next to the volumes, so that a full disk is detected before anything is replaced, and so that each volume can
 * then be moved into place with a rename.
 */
export async function unpackVolumes(
  directory: string,
  extract: (into: string) => Promise<void>,
  signal: AbortSignal,
): Promise<void> {
  await dropUnpacked(directory);
  await makeDirectory(dirname(directory));
  await makeDirectory(join(directory, UNPACKING), { mode: 0o700 });
  await extract(join(directory, UNPACKING));
  // The data must be on disk before the renames, or a power cut could leave a volume with empty files.
  await flushFileSystems([directory], signal);
}

/** Reports where the replaced volumes are kept before it moves the first one. */
export async function moveVolumesIn(directory: string, stamp: string, say: (text: string) => void): Promise<void> {
  const aside = join(directory, `${SET_ASIDE}-${stamp}`);
  // Entries with Slipway's own names are skipped. One could be a symlink, through which the replaced volumes would be
  // moved.
  for (const entry of await volumesIn(join(directory, UNPACKING))) {
    if (await exists(join(directory, entry))) {
      if (!(await exists(aside))) say(`The volumes that are replaced are kept in ${aside}.`);
      await makeDirectory(aside, { mode: 0o700 });
      await rename(join(directory, entry), join(aside, entry));
    }
    await rename(join(directory, UNPACKING, entry), join(directory, entry));
  }
}

export function dropUnpacked(directory: string): Promise<void> {
  return removeTree(join(directory, UNPACKING), 'reserved');
}

async function volumesIn(directory: string): Promise<string[]> {
  const entries = await namesIn(directory);
  return entries.filter((entry) => !['lost+found', UNPACKING].includes(entry) && !entry.startsWith(SET_ASIDE));
}

interface Tar {
  argv: string[];
  isGnu: boolean;
  /** The terminator of each name in a list of files. */
  separator: string;
  namesIn(list: string): string[];
}

/** BusyBox's tar has no options for sparse files and extended attributes. */
export async function findTar(signal: AbortSignal): Promise<Tar> {
  const isGnu = (await run(['tar', '--version'], { signal })).includes('GNU tar');
  return {
    argv: ['tar', '--numeric-owner', ...(isGnu ? ['--sparse', '--xattrs', '--xattrs-include=*'] : [])],
    isGnu,
    separator: isGnu ? '\0' : '\n',
    namesIn: (list) => [...(isGnu ? ['--null'] : []), '-T', list],
  };
}
