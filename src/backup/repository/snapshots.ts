// Finds Slipway's snapshots in a repository, the node that each belongs to, and the snapshot that a command refers to.

import { hostname } from 'node:os';
import { join } from 'node:path';
import * as z from 'zod/mini';
import { ownCaHash } from '../../distros/k3s/join/membership.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { keyOf } from '../../distros/records.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import { describeTime, parseJson } from '../../engine/values.ts';
import { readText } from '../../host/files.ts';
import { k3sSite, type Target } from '../../target/target.ts';
import { caHashOf } from '../format.ts';
import type { Restic } from './restic.ts';

/** Only a snapshot with this tag is a backup. */
const WHOLE = 'slipway';
/** The tag of a temporary snapshot that is saved while the pods are running, only to shorten the freeze. */
const DRAFT = 'slipway-draft';
/** The tag of a backup that does not include some PVC, because its directory was missing. */
const INCOMPLETE = 'incomplete';
/** The file in a snapshot that contains everything except the volumes. */
export const SNAPSHOT_ARCHIVE = 'backup.tar.gz';
const ROLES = ['server', 'worker', 'agent'] as const;
const LISTED_IN_AN_ERROR = 10;

/** A node of one cluster. The role `agent` means that only the cluster's settings and identity are backed up. */
export interface SnapshotOwner {
  node: string;
  /** For k3s, a prefix of the hash of its CA. It is the same after a restore, but changes with a new install. */
  cluster: string;
  role: (typeof ROLES)[number];
}

export interface Snapshot extends SnapshotOwner {
  id: string;
  time: string;
  withVolumes: boolean;
  isDraft: boolean;
  isIncomplete?: boolean;
  /** The size of its files before compression. */
  bytes?: number;
  paths: string[];
}

export const shortId = ({ id }: Pick<Snapshot, 'id'>): string => id.slice(0, 8);
export const isSnapshotName = (text: string): boolean => /^(latest|[0-9a-f]{4,64})$/i.test(text);

export async function readSnapshotOwner(target: Target, hasDatastore: boolean): Promise<SnapshotOwner> {
  const { settings, receipt } = target;
  const node = settings.nodeName ?? hostname();
  if (!k3sSite(target)) return { node: hostname(), cluster: keyOf(receipt.cluster), role: 'agent' };
  const isWorker = installedRole() === 'worker';
  const token = isWorker ? undefined : await readText(join(settings.dataDir, 'server/token'));
  const cluster = (caHashOf(token) ?? (await ownCaHash(settings)) ?? 'unknown').slice(0, 12);
  return { node, cluster, role: isWorker ? 'worker' : hasDatastore ? 'server' : 'agent' };
}

/**
 * The flags that `restic backup` uses to mark a snapshot. In other restic commands they select the snapshots that have
 * all these marks.
 */
export function markFlags(
  { node, cluster, role }: SnapshotOwner,
  kind: Pick<Snapshot, 'withVolumes' | 'isDraft' | 'isIncomplete'>,
): string[] {
  const tags = [kind.isDraft ? DRAFT : WHOLE, `cluster:${cluster}`, role, ...(kind.withVolumes ? ['volumes'] : [])];
  if (kind.isIncomplete) tags.push(INCOMPLETE);
  return [`--host=${node}`, `--tag=${tags.join()}`];
}

const listed = z.array(
  z.object({
    id: z.string().check(z.regex(/^[0-9a-f]{64}$/)),
    time: z.string(),
    hostname: z.optional(z.string()),
    tags: z.nullish(z.array(z.string())),
    paths: z.nullish(z.array(z.string())),
    summary: z.optional(z.object({ total_bytes_processed: z.optional(z.number()) })),
  }),
);

/** Lists Slipway's snapshots, newest first. It takes no lock, so it works with read-only keys and during a prune. */
export async function listSnapshots(restic: Restic, signal: AbortSignal): Promise<Snapshot[]> {
  let text = '';
  const onLine = (line: string): void => {
    if (line.startsWith('[')) text = line;
  };
  await restic.run(['snapshots', '--no-lock', `--tag=${WHOLE}`, `--tag=${DRAFT}`], { signal, isQuick: true, onLine });
  const all = listed.safeParse(parseJson(text)).data;
  if (!all) {
    throw new SlipwayError('restic-failed', "restic's list of snapshots cannot be read.", {
      fix: 'Remove any restic from PATH, so that Slipway uses its own, then run the same command.',
    });
  }
  const snapshots = all.flatMap(({ id, time, hostname: node, tags, paths, summary }) => {
    const cluster = tags?.find((tag) => tag.startsWith('cluster:'))?.slice('cluster:'.length);
    const role = ROLES.find((each) => tags?.includes(each));
    if (!tags || !node || !cluster || !role) return [];
    const kind = {
      withVolumes: tags.includes('volumes'),
      isDraft: !tags.includes(WHOLE),
      isIncomplete: tags.includes(INCOMPLETE),
    };
    const bytes = summary?.total_bytes_processed;
    return { id, time: new Date(time).toISOString(), node, cluster, role, ...kind, bytes, paths: paths ?? [] };
  });
  return snapshots.sort((a, b) => b.time.localeCompare(a.time));
}

const keyOfOwner = ({ cluster, node, role }: SnapshotOwner): string => [cluster, role, node].join(' ');
export const isOwnedBy = (snapshot: Snapshot, owner: SnapshotOwner): boolean =>
  keyOfOwner(snapshot) === keyOfOwner(owner);
/** One path is always the archive, so any other path is a volume. */
const holdsVolumes = ({ paths }: Snapshot): boolean => paths.length > 1;

/**
 * The backups that retention deletes after `made`, which is always kept and need not be in `all`. Backups with and
 * without volumes are counted separately, so that frequent small backups cannot replace the others. A backup that found
 * no volumes never replaces one that has volumes, because the cause may be a disk that is not mounted. For the same
 * reason, a backup with a missing PVC never replaces a complete one.
 */
export function outdatedSnapshots(
  all: Snapshot[],
  made: SnapshotOwner & Pick<Snapshot, 'id' | 'withVolumes' | 'isIncomplete'> & { isEmpty?: boolean },
  keep: number,
): Snapshot[] {
  const alike = all.filter(
    (each) => isOwnedBy(each, made) && !each.isDraft && each.withVolumes === made.withVolumes && each.id !== made.id,
  );
  const counted = alike.filter((each) => !made.isEmpty || !holdsVolumes(each));
  const complete = made.isIncomplete ? [] : counted.filter((each) => !each.isIncomplete).slice(keep - 1);
  return counted.slice(keep - 1).filter((each) => each.isIncomplete || complete.includes(each));
}

/** Returns warnings if the snapshot that Slipway chose may not be the one that the user wants. */
export function snapshotWarnings(chosen: Snapshot, all: Snapshot[], own?: SnapshotOwner): string[] {
  const doubts: string[] = [];
  if (own && (own.node !== chosen.node || own.cluster !== chosen.cluster))
    doubts.push(`The repository contains no backup of this node. This is the snapshot ${describeSnapshot(chosen)}.`);
  const fuller = all.find((each) => !each.isDraft && isOwnedBy(each, chosen) && holdsVolumes(each));
  if (fuller && !holdsVolumes(chosen))
    doubts.push(
      `The newest backup contains no volumes. To use the newest backup with volumes, pass its ID: ${describeSnapshot(fuller)}.`,
    );
  else if (chosen.isIncomplete) {
    const whole = all.find(
      (each) => !each.isDraft && !each.isIncomplete && isOwnedBy(each, chosen) && holdsVolumes(each),
    );
    const instead = whole ? ` For the newest complete one, pass its ID: ${describeSnapshot(whole)}.` : '';
    doubts.push(`The newest backup does not include a PVC whose directory was missing.${instead}`);
  }
  return doubts;
}

/**
 * Returns the named snapshot, or else this node's newest. A host with no snapshots gets another node's only if exactly
 * one node matches.
 */
export function chooseSnapshot(
  all: Snapshot[],
  { name = 'latest', own, address }: { name?: string; own?: SnapshotOwner; address: string },
): Snapshot {
  const whole = all.filter(({ isDraft }) => !isDraft);
  const newestOfEach = (some: Snapshot[]): Snapshot[] =>
    [...Map.groupBy(some, keyOfOwner).values()].flatMap((each) => each.slice(0, 1));
  const refusal = (code: string, message: string, shown: Snapshot[]): SlipwayError => {
    const fix = shown[0] ? 'Pass the ID of a snapshot. `slipway backup list` shows them all.' : 'Check the address.';
    const evidence = shown.slice(0, LISTED_IN_AN_ERROR).map(describeSnapshot).join('\n');
    return Object.assign(usageError(code, `${message} Nothing was changed.`, fix), { evidence: evidence || undefined });
  };

  let found = whole.filter(({ id }) => id.startsWith(name.toLowerCase()));
  let wanted = `no backup with the ID ${name}`;
  if (name.toLowerCase() === 'latest') {
    const isWorker = own?.role === 'worker';
    const servers = isWorker ? [] : whole.filter(({ role }) => role !== 'worker');
    const choices = [
      whole.filter((each) => own && isOwnedBy(each, own)),
      servers.filter(({ node }) => node === hostname().toLowerCase()),
      servers,
    ];
    found = newestOfEach(choices.find((some) => some.length > 0) ?? []);
    wanted = isWorker ? `no backup of the worker ${own.node} in this cluster` : 'no Slipway backup of a server';
  }
  const [only, other] = found;
  if (!only) throw refusal('snapshot-not-found', `${address} contains ${wanted}.`, newestOfEach(whole));
  if (other) throw refusal('snapshot-ambiguous', `More than one backup in ${address} matches.`, found);
  return only;
}

export const describeBytes = (bytes: number): string =>
  bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;

export function describeSnapshot(snapshot: Snapshot): string {
  const { time, role, node, cluster } = snapshot;
  return `${shortId(snapshot)}, taken at ${describeTime(time)} on the ${role} ${node} of cluster ${cluster}`;
}
