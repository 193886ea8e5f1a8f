// A verified backup from any source: a file, standard input or a snapshot.

import { constants, createWriteStream, rmdirSync } from 'node:fs';
import { access, open, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { RestoreOrigin } from '../distros/journal.ts';
import type { Caller } from '../engine/caller.ts';
import { codeOf, usageError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { parseJson } from '../engine/values.ts';
import { makeScratch } from '../host/delete.ts';
import { exists, makeDirectory } from '../host/files.ts';
import { cacheDirectory } from '../host/paths.ts';
import { PIPE, REMOTE_PLACE } from '../settings/parsers.ts';
import { parseSetting } from '../settings/resolve.ts';
import { absolutePath, MEMBERS, unpackBackup, type VerifiedBackup, verifyBackup } from './format.ts';
import type { Restic, ResticMessage } from './repository/restic.ts';
import { SNAPSHOT_ARCHIVE, type Snapshot, shortId } from './repository/snapshots.ts';
import { extractVolumes } from './volumes.ts';

/** Passes the path of the copy of standard input to the root process, which cannot read standard input again. */
const PIPED_BACKUP = 'SLIPWAY_PIPED_BACKUP';

export interface BackupSource extends VerifiedBackup {
  origin: RestoreOrigin;
  snapshot?: Snapshot;
  /** Undefined if volumes were not requested. A worker's backup has volumes but no `k3s` field. */
  volumeFolders?: string[];
  /** Writes the archive's members into a directory. */
  unpack(into: string, signal: AbortSignal): Promise<void>;
  /** Fills `into` with the volumes of one of `volumeFolders`. `unpacked` is the directory of `unpack`. */
  extractVolumes(index: number, unpacked: string, into: string, activity: Activity): Promise<void>;
}

/**
 * Returns the path of a private file that is deleted when this run ends. It is in the cache, because /tmp is often in
 * memory.
 */
export async function temporaryArchive(): Promise<string> {
  const isCacheNew = !(await exists(cacheDirectory()));
  await makeDirectory(cacheDirectory());
  const scratch = makeScratch(join(cacheDirectory(), 'archive-'));
  process.once('exit', () => {
    scratch.remove();
    try {
      if (isCacheNew) rmdirSync(cacheDirectory());
    } catch {
      // The directory is kept if this run has written other files to it.
    }
  });
  return join(scratch.path, SNAPSHOT_ARCHIVE);
}

/** The returned caller passes a piped archive to the root process when it becomes root. */
export async function archiveSource(given: Caller, file: string): Promise<{ source: BackupSource; caller: Caller }> {
  const isPiped = file === PIPE;
  const path = isPiped ? (process.env[PIPED_BACKUP] ?? (await readPipe(given))) : await readablePath(given, file);
  const verified = await verifyAs(path, isPiped ? 'Standard input' : path, given.signal);
  const source: BackupSource = {
    ...verified,
    origin: { archive: isPiped ? PIPE : path },
    volumeFolders: verified.backup.k3s?.volumeFolders,
    unpack: (into, signal) => unpackBackup(verified, into, signal),
    extractVolumes: (index, unpacked, into, { signal }) =>
      extractVolumes(join(unpacked, MEMBERS.volumes(index)), into, signal),
  };
  const requireRoot: Caller['requireRoot'] = (why, decided, environment) =>
    given.requireRoot(why, decided, { ...environment, [PIPED_BACKUP]: path });
  return { source, caller: isPiped ? { ...given, requireRoot } : given };
}

/** An error shows the name that the user passed, not the path of the temporary copy. */
function verifyAs(path: string, name: string, signal: AbortSignal): Promise<VerifiedBackup> {
  return verifyBackup(path, signal).catch((error) => {
    throw error instanceof Error ? Object.assign(error, { message: error.message.replace(path, () => name) }) : error;
  });
}

async function readPipe({ signal }: Caller): Promise<string> {
  if (process.stdin.isTTY) {
    const fix = 'Pipe the archive to this command, as in `cat FILE | slipway restore -`, or pass its path.';
    throw usageError('bad-usage', '- reads the backup from standard input, which is a terminal.', fix);
  }
  const path = await temporaryArchive();
  await pipeline(process.stdin, createWriteStream(path, { flags: 'wx', mode: 0o600 }), { signal });
  return path;
}

async function readablePath({ requireRoot }: Caller, file: string): Promise<string> {
  if (REMOTE_PLACE.test(file))
    throw usageError('bad-usage', `${file} is not a file on this host.`, 'For a restic repository, pass --repository.');
  const path = parseSetting('output', file, 'The backup') as string;
  const problem = await access(path, constants.R_OK).then(() => undefined, codeOf);
  if (problem === 'EACCES') await requireRoot(`Only root can read ${path}`);
  if (!problem && (await stat(path)).isFile()) return path;
  const fix = 'Pass the archive that `slipway backup` wrote. For a restic repository, pass --repository.';
  throw usageError('bad-usage', `There is no file ${path}.`, fix);
}

/** A snapshot contains an archive without volumes, and each volume under its own path. */
export async function snapshotSource(restic: Restic, snapshot: Snapshot, signal: AbortSignal): Promise<BackupSource> {
  const { id, paths, withVolumes, role } = snapshot;
  const name = `The snapshot ${shortId(snapshot)}`;
  const archive = paths.find((path) => path.endsWith(`/backing-up/${SNAPSHOT_ARCHIVE}`));
  const directories = [...new Set(paths.filter((path) => path !== archive).map((path) => dirname(path)))];
  if (!archive || !directories.every((directory) => absolutePath.safeParse(directory).success))
    throw usageError(
      'archive-damaged',
      `${name} is not a Slipway backup. Nothing was changed.`,
      'Use another snapshot.',
    );

  // The cache is disabled, because it would hide data that is missing from the repository.
  const reading = ['--no-lock', '--no-cache'];
  const path = await temporaryArchive();
  const copy = await open(path, 'wx', 0o600);
  await restic.run(['dump', ...reading, id, archive], { signal, stdoutFd: copy.fd }).finally(() => copy.close());
  const verified = await verifyAs(path, name, signal);
  const { backup } = verified;
  const volumeFolders = withVolumes && role !== 'agent' ? directories : undefined;
  return {
    ...verified,
    backup: { ...backup, k3s: backup.k3s && { ...backup.k3s, volumeFolders } },
    origin: { repository: restic.address, snapshot: shortId(snapshot) },
    snapshot,
    volumeFolders,
    unpack: (into, until) => unpackBackup(verified, into, until),
    extractVolumes(index, _unpacked, into, activity) {
      const onLine = (line: string): void => {
        const { bytes_restored: bytes = 0, total_bytes: total } = parseJson<ResticMessage | null>(line) ?? {};
        activity.progress(`Restoring the volumes of ${directories[index]}`, { bytes, total });
      };
      const args = ['restore', ...reading, '--sparse', `--target=${into}`, `${id}:${directories[index]}`];
      return restic.run(args, { signal: activity.signal, onLine });
    },
  };
}
