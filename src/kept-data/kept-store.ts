import { readFile } from 'node:fs/promises';
import { dirname, join, relative, resolve } from 'node:path';
import { keyOf, openRecord } from '../distros/records.ts';
import { SlipwayError } from '../engine/errors.ts';
import { isWithin } from '../host/facts/disks.ts';
import { ifPresent, isPresent, namesIn, removeRecord, syncPath, writeAtomically } from '../host/files.ts';
import { unfinishedCopyOf } from '../host/move.ts';
import { stateDirectory, volumeDirectory } from '../host/paths.ts';
import { KEPT_FORMAT, type Kept, type KeptVolume, type Move, parseKept } from './kept-format.ts';

export const KEPT_DIRECTORY = 'kept';

/**
 * The data that one uninstall kept. The files are in the cluster's volume directory, and this list records what they
 * belong to.
 */
export interface KeptSet extends Kept {
  /** The cluster's key while the set waits for the next install. A date is appended when the set is moved aside. */
  name: string;
  moves: Move[];
}

const fileOf = (name: string): string => join(stateDirectory(), KEPT_DIRECTORY, `${name}.json`);
const stampOf = ({ keptAt }: Kept): string => keptAt.replace(/\D/g, '').slice(0, 14);
export const asideName = (kept: Kept): string => `${keyOf(kept.cluster)}.${stampOf(kept)}`;
/** The suffix that the entries of a set get when it is moved aside. */
export const asideSuffix = (kept: Kept): string => `.kept-${stampOf(kept)}`;
export const topEntry = (folder: string): string => folder.replace(/\/.*/, '');

/** Lists all sets, or only those of the cluster `key`. */
export async function listKept(key?: string): Promise<KeptSet[]> {
  const files = (await namesIn(join(stateDirectory(), KEPT_DIRECTORY))).filter((file) => file.endsWith('.json')).sort();
  const names = files.map((file) => file.slice(0, -'.json'.length));
  const sets = await Promise.all(names.filter((name) => !key || name.split('.')[0] === key).map(readSet));
  // A set counts as moved aside as soon as its list has been written under the new name, even if the old list still
  // exists.
  return sets.flatMap((set) => {
    const hasTwin = sets.some((other) => other !== set && asideName(other) === asideName(set));
    if (!hasTwin) return set;
    return set.name === asideName(set) ? { ...set, transaction: { kind: 'set-aside' } } : [];
  });
}

/** The set that waits for this cluster's next install. */
export async function readKept(key: string): Promise<KeptSet | undefined> {
  return (await listKept(key)).find(({ name, reattach }) => name === key && reattach);
}

async function readSet(name: string): Promise<KeptSet> {
  const kept = parseKept(await readFile(fileOf(name), 'utf8'), fileOf(name));
  if (name !== keyOf(kept.cluster) && name !== asideName(kept)) {
    // Two lists would own the same directories, and purging one would delete the data of the other.
    throw new SlipwayError(
      'kept-data-unreadable',
      `${fileOf(name)} is a copy of a list of kept data, or has been renamed.`,
      {
        fix: `If it is a copy, move it out of that directory. The original list must be named ${kept.reattach ? keyOf(kept.cluster) : asideName(kept)}.json.`,
      },
    );
  }
  return kept.format === 1 ? { ...(await fromFormat1(kept)), name } : { moves: [], ...kept, name };
}

/**
 * Format 1 records an unfinished --keep-data in the receipt. It also has a separate `folder` for each volume, even if
 * two volumes shared a directory.
 */
async function fromFormat1(kept: Kept): Promise<Omit<KeptSet, 'name'>> {
  const isOpen = kept.reattach && !!(await openRecord(kept.cluster)).find('kept-data', 'cluster');
  const present = await namesIn(directoryOf(kept));
  const volumes = kept.volumes.map((each) => {
    if (!each.movedFrom || present.includes(each.folder ?? '')) return each;
    const around = kept.volumes
      .filter(({ movedFrom }) => movedFrom && isWithin(each.movedFrom ?? '', movedFrom))
      .sort((a, b) => (b.movedFrom?.length ?? 0) - (a.movedFrom?.length ?? 0));
    const outer =
      around.findLast(({ folder = '' }) => present.includes(folder)) ?? (isOpen ? around.at(-1) : undefined);
    return outer
      ? { ...each, folder: join(outer.folder ?? '', relative(outer.movedFrom ?? '', each.movedFrom)) }
      : each;
  });
  const moved = volumes.flatMap(({ movedFrom: from, folder: to, node }) =>
    from && to && to === topEntry(to) ? { from, to, node } : [],
  );
  const moves = [...new Map(moved.map((move) => [`${move.node}:${move.from}`, move])).values()];
  return { ...kept, volumes, moves, transaction: isOpen ? { kind: 'keep' } : undefined };
}

export async function writeKept({ name, ...kept }: KeptSet): Promise<void> {
  await writeAtomically(fileOf(name), `${JSON.stringify({ ...kept, format: KEPT_FORMAT }, null, 2)}\n`);
  await syncPath(dirname(fileOf(name)));
}

export async function forgetKept(name: string): Promise<void> {
  await removeRecord(fileOf(name));
  // If a power cut brought the list back, it would refer to directories that are in use again.
  for (const path of [dirname(fileOf(name)), stateDirectory()]) await ifPresent(syncPath(path));
}

export function directoryOf({ cluster }: Kept): string {
  return volumeDirectory(keyOf(cluster));
}

/** The entries of a cluster's volume directory that do not belong to any kept data. */
export async function unlistedEntries(key: string): Promise<string[]> {
  const owned = new Set((await listKept(key)).flatMap(ownedEntries));
  return (await namesIn(volumeDirectory(key))).filter((entry) => !owned.has(entry) && entry !== 'lost+found').sort();
}

/** During a transaction, the result also includes the old and temporary names of the entries. */
export function ownedEntries(set: KeptSet): string[] {
  const { entries, moves, transaction } = set;
  if (transaction?.kind === 'set-aside') return entries.flatMap((each) => [each, each.replace(asideSuffix(set), '')]);
  return [...entries, ...moves.map(({ to }) => unfinishedCopyOf(to))];
}

/**
 * The directories of a set that belong to no volume, such as data that a restore replaced, or data that could not be
 * identified without the API.
 */
export function otherFiles(set: KeptSet): string[] {
  const ofVolumes = new Set(set.volumes.map(({ folder = '' }) => topEntry(folder)));
  return set.entries.filter((entry) => !ofVolumes.has(entry)).map((entry) => join(directoryOf(set), entry));
}

/** Returns the current path of a volume's data, which an open transaction may be moving. */
export async function findVolumeData(
  set: KeptSet,
  { folder, movedFrom }: Partial<KeptVolume>,
): Promise<string | undefined> {
  if (folder === undefined) return undefined;
  const move = set.moves.find(({ to }) => isWithin(folder, to));
  const places = [
    folder,
    set.transaction?.kind === 'set-aside' && folder.replace(asideSuffix(set), ''),
    set.transaction?.kind === 'keep' && set.cluster.type === 'k3s' && movedFrom,
    set.transaction?.kind === 'keep' && move && join(unfinishedCopyOf(move.to), relative(move.to, folder)),
  ].flatMap((path) => (typeof path === 'string' ? resolve(directoryOf(set), path) : []));
  // If only root can read the directory, the data is assumed to be there.
  for (const path of places) if (await isPresent(path).catch(() => true)) return path;
  return undefined;
}
