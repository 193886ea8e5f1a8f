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

/** What one uninstall kept. The bytes stay in the cluster's volume directory; this file says whose they are. */
export interface KeptSet extends Kept {
  /** The cluster's key while it waits for the next install, and with a date once it has been set aside. */
  name: string;
  moves: Move[];
}

const fileOf = (name: string): string => join(stateDirectory(), KEPT_DIRECTORY, `${name}.json`);
const stampOf = ({ keptAt }: Kept): string => keptAt.replace(/\D/g, '').slice(0, 14);
export const asideName = (kept: Kept): string => `${keyOf(kept.cluster)}.${stampOf(kept)}`;
/** What the entries of a set that is set aside end in. */
export const asideSuffix = (kept: Kept): string => `.kept-${stampOf(kept)}`;
export const topEntry = (folder: string): string => folder.replace(/\/.*/, '');

/** Every set, or those of one cluster. */
export async function listKept(key?: string): Promise<KeptSet[]> {
  const files = (await namesIn(join(stateDirectory(), KEPT_DIRECTORY))).filter((file) => file.endsWith('.json')).sort();
  const names = files.map((file) => file.slice(0, -'.json'.length));
  const sets = await Promise.all(names.filter((name) => !key || name.split('.')[0] === key).map(readSet));
  // A set is set aside from the moment at which its second list is written.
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
    // Two lists would own the same directories, and a purge of one would erase the other's data.
    throw new SlipwayError('kept-data-unreadable', `${fileOf(name)} is a copy of a list, or has been renamed.`, {
      fix: `Move a copy out of that directory. The list itself must be named ${kept.reattach ? keyOf(kept.cluster) : asideName(kept)}.json.`,
    });
  }
  return kept.format === 1 ? { ...(await fromFormat1(kept)), name } : { moves: [], ...kept, name };
}

/** Format 1 has an open keep in the receipt, and a folder for each volume even where two had one directory. */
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
  // A list that came back after a power cut would claim directories that are in use again.
  for (const path of [dirname(fileOf(name)), stateDirectory()]) await ifPresent(syncPath(path));
}

export function directoryOf({ cluster }: Kept): string {
  return volumeDirectory(keyOf(cluster));
}

/** The entries of a cluster's volume directory, less those that belong to kept data. */
export async function unlistedEntries(key: string): Promise<string[]> {
  const owned = new Set((await listKept(key)).flatMap(ownedEntries));
  return (await namesIn(volumeDirectory(key))).filter((entry) => !owned.has(entry) && entry !== 'lost+found').sort();
}

/** Amid a transaction, also under the names that they have on their way. */
export function ownedEntries(set: KeptSet): string[] {
  const { entries, moves, transaction } = set;
  if (transaction?.kind === 'set-aside') return entries.flatMap((each) => [each, each.replace(asideSuffix(set), '')]);
  return [...entries, ...moves.map(({ to }) => unfinishedCopyOf(to))];
}

/** The directories of a set that are no volume's, such as what a restore replaced, or what no API could be asked about. */
export function otherFiles(set: KeptSet): string[] {
  const ofVolumes = new Set(set.volumes.map(({ folder = '' }) => topEntry(folder)));
  return set.entries.filter((entry) => !ofVolumes.has(entry)).map((entry) => join(directoryOf(set), entry));
}

/** Where a volume's bytes are at this moment. A transaction may be on its way with them. */
export async function findBytes(set: KeptSet, { folder, movedFrom }: Partial<KeptVolume>): Promise<string | undefined> {
  if (folder === undefined) return undefined;
  const move = set.moves.find(({ to }) => isWithin(folder, to));
  const places = [
    folder,
    set.transaction?.kind === 'set-aside' && folder.replace(asideSuffix(set), ''),
    set.transaction?.kind === 'keep' && set.cluster.type === 'k3s' && movedFrom,
    set.transaction?.kind === 'keep' && move && join(unfinishedCopyOf(move.to), relative(move.to, folder)),
  ].flatMap((path) => (typeof path === 'string' ? resolve(directoryOf(set), path) : []));
  // A directory that only root may enter can be taken to hold it.
  for (const path of places) if (await isPresent(path).catch(() => true)) return path;
  return undefined;
}
