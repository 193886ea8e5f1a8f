// A worker's backup contains only its volumes. They are restored with the same transaction as a server's volumes.

import { clearRestore } from '../backup/clean-up.ts';
import { BACKUP_TIMEOUT_MS } from '../backup/create.ts';
import { describeSnapshot, isOwnedBy, readSnapshotOwner, type Snapshot } from '../backup/repository/snapshots.ts';
import { unpackAllVolumes } from '../backup/restore/data-steps.ts';
import type { BackupSource } from '../backup/source.ts';
import { moveVolumesIn, requireVolumeDirectories, VOLUME_OPTION, volumeRoots } from '../backup/volumes.ts';
import { closeRestore, findEntry, findOpenRestore, type RestoreEntry, writeEntry } from '../distros/journal.ts';
import { optionsInForce } from '../distros/k3s/in-force.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { followServiceLog, holdAtBoot, releaseAtBoot, startService, stopService } from '../distros/k3s/service.ts';
import { awaitActive } from '../distros/k3s/start.ts';
import { stopPods } from '../distros/k3s/stop.ts';
import { type Caller, withIntent } from '../engine/caller.ts';
import { NOTHING_CHANGED, type SlipwayError, usageError } from '../engine/errors.ts';
import type { Plan } from '../engine/plan.ts';
import { timeStamp } from '../engine/values.ts';
import { flushFileSystems } from '../host/move.ts';
import { openTarget } from '../target/open.ts';
import { K3S } from '../target/select.ts';
import { describeTarget, k3sSite } from '../target/target.ts';
import { type Action, CHECK_HEALTH } from './action.ts';
import { refuseUnfinishedUninstall } from './install-checks.ts';
import { recoveryOf } from './recovery.ts';

export async function restoreWorker(caller: Caller, source: BackupSource, snapshot: Snapshot): Promise<Action> {
  const wrongHost = (): SlipwayError =>
    usageError(
      'restore-wrong-host',
      `The snapshot contains the volumes of the worker ${snapshot.node} of cluster ${snapshot.cluster}, and this host is not that node. ${NOTHING_CHANGED}`,
      `Join this host to that cluster with --node-name ${snapshot.node}, because the volumes are pinned to that node name. Then run the same command.`,
    );
  if (installedRole() !== 'worker') throw wrongHost();
  const target = await openTarget(withIntent(caller, 'restore'), K3S);
  const site = k3sSite(target);
  if (!site || !isOwnedBy(snapshot, await readSnapshotOwner(target, false))) throw wrongHost();
  refuseUnfinishedUninstall(target);
  const { receipt, settings } = target;
  const { volumeFolders: directories = [], origin, backup } = source;
  if (directories.length === 0) {
    const message = `The snapshot ${origin.snapshot} contains no volumes, and a worker has nothing else to restore. ${NOTHING_CHANGED}`;
    throw usageError(
      'snapshot-not-found',
      message,
      'Pass the ID of an earlier snapshot. `slipway backup list` shows the IDs.',
    );
  }
  const interrupted = await findOpenRestore(receipt);
  const usual = [...volumeRoots(settings.dataDir, await optionsInForce()), ...(interrupted?.volumeFolders ?? [])];
  for (const directory of directories) {
    const k3s = { options: { [VOLUME_OPTION]: [directory] }, volumeFolders: [directory] };
    await requireVolumeDirectories({ settings: backup.settings, k3s }, usual);
  }

  const reach = (stage: RestoreEntry['stage']): Promise<void> =>
    writeEntry(receipt, 'restore', { stage, ...origin, volumeFolders: directories });
  const plan: Plan = [
    {
      id: 'restore.unpack',
      title: 'Unpack the backup',
      timeoutMs: BACKUP_TIMEOUT_MS,
      async apply(context) {
        await reach(interrupted?.stage ?? 'unpacking');
        await unpackAllVolumes(source, context);
      },
    },
    {
      id: 'restore.stop',
      title: 'Stop k3s and its pods',
      restarts: 'node',
      async apply(context) {
        await reach('replacing');
        await holdAtBoot(receipt, context.signal);
        await stopService('worker', context.signal);
        await stopPods(site, context);
      },
    },
    {
      id: 'restore.volumes',
      title: 'Restore the volumes',
      async apply({ signal, warn }) {
        const stamp = timeStamp();
        for (const directory of directories)
          await moveVolumesIn(directory, stamp, (text) => warn('restore.volumes', text));
        await flushFileSystems(directories, signal);
      },
    },
    {
      id: 'restore.start',
      title: 'Start k3s',
      async apply(context) {
        const logged = await followServiceLog('worker');
        await releaseAtBoot(receipt, 'worker', context.signal);
        await startService('worker', context.signal);
        // Pods may write to the volumes from now on, so repeating the restore would undo their changes.
        await closeRestore(receipt);
        await awaitActive('worker', logged, context);
      },
    },
  ];
  return {
    target: describeTarget(target),
    settings,
    receipt,
    recovery: recoveryOf(receipt, target.transactions),
    overview: [
      `The backup is the snapshot ${describeSnapshot(snapshot)}. It restores the volumes in ${directories.join(' and ')}. This host's pods stop, and every change to those volumes since then is undone.`,
    ],
    consent: { question: 'Restore it?', destructive: true },
    plan,
    isAllNeeded: true,
    nextCommands: [CHECK_HEALTH],
    report: async () => ({
      json: { restored: { createdAt: backup.createdAt, snapshot: snapshot.id, volumes: directories } },
      text: [
        {
          headline: `Restored: the worker ${snapshot.node} is running again, with its volumes from ${backup.createdAt}.`,
        },
      ],
    }),
    async cleanUp() {
      if (settings.dryRun || !caller.firstChange.aborted) return;
      await clearRestore(receipt, findEntry(receipt, 'restore') ?? { stage: 'placed', volumeFolders: directories });
    },
  };
}
