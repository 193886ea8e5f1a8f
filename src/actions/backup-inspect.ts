// `backup list` and `backup verify`, which change nothing.

import { statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { walk } from '../backup/changes.ts';
import { BACKUP_TIMEOUT_MS } from '../backup/create.ts';
import { unzipSnapshot } from '../backup/etcd-snapshot.ts';
import { findBackup, readRepository } from '../backup/find.ts';
import { MEMBERS } from '../backup/format.ts';
import { inspectDatastore } from '../backup/inspect-datastore.ts';
import { describeBytes, describeSnapshot, isOwnedBy, type Snapshot, shortId } from '../backup/repository/snapshots.ts';
import type { Caller } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Step } from '../engine/plan.ts';
import { inScratchDirectory, makeDirectory } from '../host/files.ts';
import { cacheDirectory } from '../host/paths.ts';
import { count } from '../preflight/check.ts';
import type { Action, Report } from './action.ts';

/** The kubelet evicts pods when less than this fraction of a disk is free. */
const SPARE_SHARE = 0.05;

const toJson = ({ isDraft: _draft, paths: _paths, isIncomplete, ...fields }: Snapshot): object => ({
  ...fields,
  incomplete: !!isIncomplete,
});

export async function list(given: Caller): Promise<Report> {
  const { restic, snapshots, own } = await readRepository(given);
  const whole = snapshots.filter(({ isDraft }) => !isDraft).reverse();
  const isOwn = (snapshot: Snapshot): boolean => !!own && isOwnedBy(snapshot, own);
  // A column that is the same in every row would only make the table wider than the terminal.
  const hasSeveralClusters = whole.some(({ cluster }) => cluster !== whole[0]?.cluster);
  const header = ['ID', 'TIME (UTC)', 'NODE', 'ROLE', ...(hasSeveralClusters ? ['CLUSTER'] : []), 'VOLUMES', 'SIZE'];
  const rows = whole.map((snapshot) => [
    shortId(snapshot),
    snapshot.time.replace('T', ' ').slice(0, 19),
    `${snapshot.node}${isOwn(snapshot) ? ' (this node)' : ''}`,
    snapshot.role,
    ...(hasSeveralClusters ? [snapshot.cluster] : []),
    snapshot.isIncomplete ? 'incomplete' : snapshot.withVolumes ? 'yes' : 'no',
    snapshot.bytes === undefined ? '' : describeBytes(snapshot.bytes),
  ]);
  return {
    json: { repository: restic.address, snapshots: whole.map((each) => ({ ...toJson(each), thisNode: isOwn(each) })) },
    text: [
      rows.length > 0 ? { table: [header, ...rows] } : `${restic.address} contains no backup that Slipway created.`,
    ],
  };
}

export async function verify(given: Caller, [operand]: string[]): Promise<Action> {
  const { source, caller } = await findBackup(given, operand, { expectsOwn: true });
  const { backup, snapshot, origin } = source;
  const directories = caller.settings.withVolumes === false ? [] : (source.volumeFolders ?? []);
  const found: { datastore?: string; files: number; bytes: number } = { files: 0, bytes: 0 };
  const trial: Step = {
    id: 'backup.verify',
    title: 'Restore the backup to a temporary directory and open its datastore',
    bookkeeping: true,
    timeoutMs: BACKUP_TIMEOUT_MS,
    async apply(context) {
      const { signal } = context;
      await makeDirectory(cacheDirectory());
      const members = backup.files.reduce((sum, { size }) => sum + size, 0);
      await requireDiskSpace(directories.length > 0 ? members + (snapshot?.bytes ?? members) : 0);
      const restoreInto = async (scratch: string): Promise<void> => {
        const unpacked = join(scratch, 'archive');
        await source.unpack(unpacked, signal);
        if (backup.k3s) {
          await unzipSnapshot(join(unpacked, MEMBERS.datastore), signal);
          found.datastore = await inspectDatastore(join(unpacked, MEMBERS.datastore));
        }
        for (const index of directories.keys()) {
          const into = join(scratch, `volumes-${index}`);
          await makeDirectory(into);
          await source.extractVolumes(index, unpacked, into, context);
          await walk([into], signal, (_, status) => {
            if (status.isFile()) Object.assign(found, { files: found.files + 1, bytes: found.bytes + status.size });
          });
        }
      };
      await inScratchDirectory(restoreInto, join(cacheDirectory(), 'verifying-'));
    },
  };
  const name = snapshot ? `snapshot ${describeSnapshot(snapshot)}` : `archive ${origin.archive}`;
  return {
    target: `the ${name}`,
    plan: trial,
    report: async () => ({
      json: {
        verified: {
          ...origin,
          createdAt: backup.createdAt,
          datastore: backup.k3s?.datastore,
          volumes: directories,
          files: found.files,
          bytes: found.bytes,
        },
      },
      text: [
        { headline: `The ${snapshot ? `snapshot ${shortId(snapshot)}` : 'archive'} can be restored.` },
        found.datastore ? `Its datastore ${found.datastore}.` : 'It contains no datastore.',
        directories.length > 0
          ? `Its volumes were read in full: ${count(found.files, 'file')}, ${describeBytes(found.bytes)}.`
          : source.volumeFolders?.length
            ? 'Its volumes were not read.'
            : 'It contains no volumes.',
      ],
    }),
  };
}

async function requireDiskSpace(bytes: number): Promise<void> {
  const { bavail, blocks, bsize } = await statfs(cacheDirectory());
  const room = Math.max(0, bavail - blocks * SPARE_SHARE) * bsize;
  if (bytes <= room) return;
  const message = `A test restore needs ${describeBytes(bytes)} in ${cacheDirectory()}, but only ${describeBytes(room)} can be used there.`;
  throw new SlipwayError('disk-full', message, {
    fix: 'Run this command on a machine with more free disk space, or pass --no-with-volumes to verify only the datastore.',
  });
}
