import { open, readdir, rename } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Site } from '../distros/distro.ts';
import type { K3sOptions } from '../distros/k3s/in-force.ts';
import { removeTree } from '../host/delete.ts';
import { run } from '../host/exec.ts';
import { exists, makeFolder, namesIn } from '../host/files.ts';
import { volumeFolder } from '../host/paths.ts';

/** In a volume folder: what a restore has replaced, and what it is unpacking. */
export const SET_ASIDE = 'before-restore';
const UNPACKING = '.slipway-restoring';

/** The folders in which this host's provisioner keeps volumes, where they hold any. */
export async function volumeFolders({ key, settings }: Site, options: K3sOptions): Promise<string[]> {
  const configured = options.get('default-local-storage-path')?.at(-1);
  const folders = [
    ...new Set([volumeFolder(key), join(settings.dataDir, 'storage'), join(configured ?? volumeFolder(key), '.')]),
  ];
  const entries = await Promise.all(folders.map(volumesIn));
  return folders.filter((_, index) => entries[index]?.length);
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
}

/** Says where the volumes that it replaces go, before it moves the first. */
export async function moveVolumesIn(folder: string, stamp: string, say: (text: string) => void): Promise<void> {
  const aside = join(folder, `${SET_ASIDE}-${stamp}`);
  for (const entry of await readdir(join(folder, UNPACKING))) {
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
