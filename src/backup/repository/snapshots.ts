// Which snapshots in a repository are Slipway's, whose they are, and which one a command means.

import { hostname } from 'node:os';
import { join } from 'node:path';
import * as z from 'zod/mini';
import { ownCaHash } from '../../distros/k3s/join/membership.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { keyOf } from '../../distros/records.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import { parseJson } from '../../engine/values.ts';
import { readText } from '../../host/files.ts';
import { k3sSite, type Target } from '../../target/target.ts';
import { caHashOf } from '../format.ts';
import type { Restic } from './restic.ts';

/** Only a snapshot with this tag is a backup. */
const WHOLE = 'slipway';
/** Made while the pods ran, only to shorten the freeze. */
const DRAFT = 'slipway-draft';
/** A backup that lacks a PVC, whose directory was missing. */
const INCOMPLETE = 'incomplete';
/** The file in a snapshot that holds all but the volumes. */
export const SNAPSHOT_ARCHIVE = 'backup.tar.gz';
const ROLES = ['server', 'worker', 'agent'] as const;
const LISTED_IN_AN_ERROR = 10;

/** A node of one cluster. `agent` stands for a cluster of which only the settings and the identity are saved. */
export interface SnapshotOwner {
  node: string;
  /** For k3s, the start of the hash of its CA. A restore keeps it, and a new install does not. */
  cluster: string;
  role: (typeof ROLES)[number];
}

export interface Snapshot extends SnapshotOwner {
  id: string;
  time: string;
  withVolumes: boolean;
  isDraft: boolean;
  isIncomplete?: boolean;
  /** Of its files, before restic has compressed them. */
  bytes?: number;
  paths: string[];
}

export const shortId = ({ id }: Pick<Snapshot, 'id'>): string => id.slice(0, 8);
export const isSnapshotName = (text: string): boolean => /^(latest|[0-9a-f]{4,64})$/i.test(text);

export async function ownerOf(target: Target, hasDatastore: boolean): Promise<SnapshotOwner> {
  const { settings, receipt } = target;
  const node = settings.nodeName ?? hostname();
  if (!k3sSite(target)) return { node: hostname(), cluster: keyOf(receipt.cluster), role: 'agent' };
  const isWorker = installedRole() === 'worker';
  const token = isWorker ? undefined : await readText(join(settings.dataDir, 'server/token'));
  const cluster = (caHashOf(token) ?? (await ownCaHash(settings)) ?? 'unknown').slice(0, 12);
  return { node, cluster, role: isWorker ? 'worker' : hasDatastore ? 'server' : 'agent' };
}

/** The flags with which `restic backup` marks a snapshot. To its other commands they mean those with all these marks. */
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

/** Slipway's own, the newest first. It takes no lock, so it works with read-only keys and beside a prune. */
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
/** One of its paths is the archive. */
const holdsVolumes = ({ paths }: Snapshot): boolean => paths.length > 1;

/**
 * The backups that retention deletes after `made`, which always stays and need not be among `all`. Those with and
 * without volumes are counted apart, so that frequent small ones cannot push out the others. One that found no
 * volume pushes out none that has any, since the cause may be a disk that is not mounted. For the same reason
 * those that lack a PVC never count against complete ones.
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

/** Why the snapshot that Slipway chose may not be the one that the user has in mind. */
export function doubtsAbout(chosen: Snapshot, all: Snapshot[], own?: SnapshotOwner): string[] {
  const doubts: string[] = [];
  if (own && (own.node !== chosen.node || own.cluster !== chosen.cluster))
    doubts.push(`The repository holds no backup of this node. This is the snapshot ${describeSnapshot(chosen)}.`);
  const fuller = all.find((each) => !each.isDraft && isOwnedBy(each, chosen) && holdsVolumes(each));
  if (fuller && !holdsVolumes(chosen))
    doubts.push(
      `The newest backup holds no volumes. For the newest that does, give its ID: ${describeSnapshot(fuller)}.`,
    );
  else if (chosen.isIncomplete) {
    const whole = all.find(
      (each) => !each.isDraft && !each.isIncomplete && isOwnedBy(each, chosen) && holdsVolumes(each),
    );
    const instead = whole ? ` For the newest complete one, give its ID: ${describeSnapshot(whole)}.` : '';
    doubts.push(`The newest backup lacks a PVC, whose directory was missing.${instead}`);
  }
  return doubts;
}

/** The one that is named, or else the newest of this node. A host without any gets it only where one node is meant. */
export function chooseSnapshot(
  all: Snapshot[],
  { name = 'latest', own, address }: { name?: string; own?: SnapshotOwner; address: string },
): Snapshot {
  const whole = all.filter(({ isDraft }) => !isDraft);
  const newestOfEach = (some: Snapshot[]): Snapshot[] =>
    [...Map.groupBy(some, keyOfOwner).values()].flatMap((each) => each.slice(0, 1));
  const refusal = (code: string, message: string, shown: Snapshot[]): SlipwayError => {
    const fix = shown[0] ? 'Give the ID of a snapshot. `slipway backup list` shows them all.' : 'Check the address.';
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
    wanted = isWorker
      ? `no backup of the worker ${own.node} in this cluster`
      : 'no backup that Slipway made of a server';
  }
  const [only, other] = found;
  if (!only) throw refusal('snapshot-not-found', `${address} holds ${wanted}.`, newestOfEach(whole));
  if (other) throw refusal('snapshot-ambiguous', `Several backups in ${address} could be meant.`, found);
  return only;
}

export const describeBytes = (bytes: number): string =>
  bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;

export function describeSnapshot(snapshot: Snapshot): string {
  const { time, role, node, cluster } = snapshot;
  return `${shortId(snapshot)}, made at ${time.replace(/\.\d+/, '')} on the ${role} ${node} of cluster ${cluster}`;
}
