// Kept data is checked before it is used, because a disk may not be mounted, or someone may have deleted files.

import { createHash } from 'node:crypto';
import { lstat, readdir, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import { isWaived } from '../engine/findings.ts';
import type { Activity } from '../engine/plan.ts';
import { ifPresent } from '../host/files.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { Settings } from '../settings/table.ts';
import type { Fingerprint, Kept } from './kept-format.ts';
import { directoryOf, findVolumeData, type KeptSet } from './kept-store.ts';

const CHECK = 'data.fingerprint';
/**
 * This sample distinguishes a volume from another, or from a partly deleted copy. Its cost does not grow with the
 * volume.
 */
const SAMPLE = { paths: 1_000, files: 16, bytes: 4_096 };

/**
 * Hashes the names and sizes of the entries nearest the root, and the start of the first files. Times and owners are
 * ignored, because copying changes them.
 */
async function takeFingerprint(root: string): Promise<Fingerprint | undefined> {
  if (!(await ifPresent(stat(root)).catch(() => true))) return undefined;
  const hash = createHash('sha256');
  const paths = [''];
  let [files, isEmpty] = [0, true];
  // This loop also visits the paths that it appends.
  for (const path of paths) {
    hash.update(`\0${path}\0`);
    try {
      const status = await (path ? lstat : stat)(join(root, path));
      if (status.isDirectory()) {
        const names = (await readdir(join(root, path))).filter((name) => name !== 'lost+found').sort();
        paths.push(...names.slice(0, SAMPLE.paths - paths.length).map((name) => join(path, name)));
      } else if (status.isFile()) {
        hash.update(`${status.size}\0`);
        if (files++ < SAMPLE.files) hash.update(await Bun.file(join(root, path)).slice(0, SAMPLE.bytes).bytes());
      }
      isEmpty &&= !path && status.isDirectory();
    } catch (error) {
      // An ordinary user cannot read what pods have written as root, and a name that is not UTF-8 cannot be opened.
      hash.update(`${codeOf(error)}\0`);
      isEmpty = false;
    }
  }
  return { isEmpty, digest: hash.digest('hex') };
}

export function hasFiles(path: string): Promise<boolean> {
  return readdir(path).then(
    (names) => names.some((name) => name !== 'lost+found'),
    (error) => codeOf(error) !== 'ENOENT',
  );
}

/** A directory that is missing keeps its previous fingerprint, so that a later check reports it as missing. */
export async function takeFingerprints(set: KeptSet): Promise<Kept['fingerprints']> {
  const folders = [...new Set([...set.volumes.map(({ folder }) => folder), ...set.moves.map(({ to }) => to)])];
  const taken = await mapConcurrent(folders, async (folder) => {
    const fingerprint =
      folder && ((await takeFingerprint(join(directoryOf(set), folder))) ?? set.fingerprints?.[folder]);
    return fingerprint ? [[folder, fingerprint] as const] : [];
  });
  return Object.fromEntries(taken.flat());
}

/**
 * Returns one line for each directory that differs from when it was kept. While a transaction is open, changed content
 * is accepted, because pods may have written to it.
 */
async function findDifferences(set: KeptSet): Promise<string[]> {
  const { fingerprints, transaction, volumes } = set;
  const isUnsealed = transaction?.kind === 'keep';
  // Without fingerprints, only the existence of each PVC's directory can be checked.
  const claimed = isUnsealed ? [] : volumes.flatMap(({ claim, folder }) => (claim && folder) || []);
  const onTheirWay = await mapConcurrent(
    isUnsealed && set.cluster.type === 'k3s' ? set.moves : [],
    async ({ from, to }) =>
      (await findVolumeData(set, { folder: to, movedFrom: from })) ? [] : `${join(directoryOf(set), to)} is missing`,
  );
  const ours = await mapConcurrent([...new Set(fingerprints ? Object.keys(fingerprints) : claimed)], async (folder) => {
    const path = join(directoryOf(set), folder);
    const [then, now] = [fingerprints?.[folder], await takeFingerprint(path)];
    if (!now) return `${path} is missing`;
    if (now.isEmpty && then?.isEmpty === false) return `${path} is empty`;
    return then && !transaction && then.digest !== now.digest ? `${path} has changed` : [];
  });
  // Users may change their own directories, so these only have to contain files.
  const theirs = await mapConcurrent(volumes, async ({ onHost }) =>
    onHost && !(await hasFiles(onHost)) ? `${onHost} is missing or empty` : [],
  );
  return [...onTheirWay, ...ours, ...theirs].flat();
}

export async function verifyKeptData(set: KeptSet, settings: Settings, warn: Activity['warn']): Promise<void> {
  const remedy = 'Mount its disk or restore the files, then run the same command.';
  refuseDifferences(await findDifferences(set), remedy, settings, warn);
}

export function refuseDifferences(lines: string[], remedy: string, settings: Settings, warn: Activity['warn']): void {
  if (lines.length === 0) return;
  if (!isWaived(CHECK, settings)) {
    throw new SlipwayError(
      'kept-data-differs',
      'The kept data is missing or has changed since the uninstall. Slipway has not modified it.',
      {
        evidence: lines.join('\n'),
        fix: `${remedy} To use the data as it is, pass --skip-check ${CHECK}.`,
      },
    );
  }
  warn('kept-data.changed', `The kept data is used as it is, although ${lines.join('; ')}.`);
}
