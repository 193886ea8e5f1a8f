import { join } from 'node:path';
import { codeOf, messageOf, SlipwayError, toSlipwayError, usageError, withEvidence } from '../../engine/errors.ts';
import { log } from '../../engine/log.ts';
import type { Activity, Step } from '../../engine/plan.ts';
import { isWithin } from '../../host/facts/disks.ts';
import { resolveLinks, writeAtomically } from '../../host/files.ts';
import { cacheDirectory, stateDirectory } from '../../host/paths.ts';
import { k3sSite, type Target } from '../../target/target.ts';
import { closeBackup, openBackup } from '../clean-up.ts';
import { BACKUP_TIMEOUT_MS, serverWithData, writeBackup } from '../create.ts';
import type { Backup } from '../format.ts';
import { nodeVolumes } from '../node-volumes.ts';
import type { Repository } from './access.ts';
import { Restic } from './restic.ts';
import { type SavedSnapshot, SnapshotSaver } from './save.ts';
import {
  isOwnedBy,
  listSnapshots,
  markFlags,
  outdatedSnapshots,
  readSnapshotOwner,
  SNAPSHOT_ARCHIVE,
  type SnapshotOwner,
  shortId,
} from './snapshots.ts';

/** restic compresses the data itself, and it can deduplicate only uncompressed data. */
const UNCOMPRESSED = 0;

const ALL = '--unsafe-allow-remove-all';

/**
 * The flags of `restic forget` for this node's drafts after a failure, or undefined if removing them is pointless. The
 * newest draft is kept so that its data need not be uploaded again, unless the repository is full. A prune runs only if
 * the user has passed --keep.
 */
export function draftRemoval(code: string | undefined, hasDrafted: boolean, mayPrune: boolean): string[] | undefined {
  if (code === 'repository-full') return [ALL, ...(mayPrune ? ['--prune', '--max-repack-size=0'] : [])];
  if (!hasDrafted || code?.startsWith('repository-')) return undefined;
  return ['--keep-last=1', '--group-by=host', ...(mayPrune ? ['--prune'] : [])];
}

export interface SnapshotResult {
  saved: SavedSnapshot;
  backup: Backup;
  isRepositoryNew: boolean;
  /** The IDs of the backups that retention has deleted. */
  deleted: string[];
}

export function remindOfPassword({ warn }: Pick<Activity, 'warn'>): void {
  const text =
    "Keep the repository's password somewhere other than this host, such as a password manager. Without it, nobody can restore these backups.";
  warn('backup.keep-password', text);
}

/** Refuses a directory that a restore would replace or that an uninstall would remove. */
export async function requireSafePlace({ address }: Repository, { settings }: Target): Promise<void> {
  if (!address.startsWith('/')) return;
  const real = await resolveLinks(address);
  for (const directory of [stateDirectory(), cacheDirectory(), settings.dataDir, '/etc/rancher', '/var/lib/kubelet']) {
    if (!isWithin(real, await resolveLinks(directory))) continue;
    const message = `The repository ${address} is in ${directory}, where an uninstall or a restore could delete it.`;
    throw usageError(
      'bad-setting',
      message,
      'Use a directory on another disk, or better, a repository on another machine.',
    );
  }
}

/** `result` is filled in as the steps run. */
export function snapshotSteps(
  target: Target,
  repository: Repository,
  { withVolumes, isScheduled }: { withVolumes: boolean; isScheduled: boolean },
): { save: Step; retain: Step | undefined; result: SnapshotResult } {
  const { settings, receipt } = target;
  const { keep } = settings;
  const result = { deleted: [] as string[] } as SnapshotResult;
  let restic: Restic;
  let owner: SnapshotOwner;

  const forget = (ids: string[], flags: string[], activity: Activity): Promise<void> =>
    restic.retryWhileLocked(activity, () => restic.run(['forget', ...flags, ...ids], { signal: activity.signal }));
  /** A draft that is not removed is harmless, and the next backup that saves a draft removes both. */
  const removeDrafts = async (activity: Activity, flags = [ALL]): Promise<void> => {
    activity.progress('Removing the temporary snapshot');
    const drafts = markFlags(owner, { isDraft: true, withVolumes: false });
    await forget([], [...drafts, ...flags], activity).catch((error) => {
      activity.signal.throwIfAborted();
      log(`removing the temporary snapshot: ${messageOf(error)}`);
    });
  };
  /** Removes every snapshot that this run has saved, except its final backup. */
  const removeInconsistent = async (activity: Activity, since: string): Promise<void> => {
    const now = new Date().toISOString();
    let ids: string[] = [];
    try {
      ids = (await listSnapshots(restic, activity.signal))
        .filter((each) => isOwnedBy(each, owner) && !each.isDraft && each.time >= since && each.time <= now)
        .flatMap(({ id }) => (id === result.saved?.id ? [] : id));
      if (ids.length > 0) await forget(ids, [], activity);
    } catch (error) {
      activity.signal.throwIfAborted();
      log(`removing inconsistent snapshots: ${messageOf(error)}`);
      const text = `Do not restore these snapshots, which could not be removed: ${ids.map((id) => shortId({ id })).join(', ')}.`;
      if (ids.length > 0) activity.warn('backup.leftovers', `${text} ${messageOf(error)}`);
    }
  };

  const save: Step = {
    id: 'backup.snapshot',
    title: `Back up to ${repository.address}`,
    timeoutMs: BACKUP_TIMEOUT_MS,
    async apply(context) {
      const began = new Date().toISOString();
      const lacking = new Set<string>();
      let findVolumes: Awaited<ReturnType<typeof nodeVolumes>> | undefined;
      [restic, owner, findVolumes] = await Promise.all([
        Restic.of(repository, settings, context),
        serverWithData(target).then((server) => readSnapshotOwner(target, !!server)),
        withVolumes ? nodeVolumes(target, context, lacking) : undefined,
      ]);
      const archive = join(await openBackup(receipt, k3sSite(target) && { output: '' }), SNAPSHOT_ARCHIVE);
      const source = {
        owner,
        withVolumes,
        lacking,
        archive,
        limitMs: settings.maxFreeze,
        mayInitialise: !isScheduled,
        findVolumes: findVolumes ?? (async () => []),
        async writeArchive() {
          result.backup = await writeBackup(target, archive, { level: UNCOMPRESSED }, context);
        },
      };
      const saver = new SnapshotSaver(restic, source, context);
      let removal: string[] | undefined;
      try {
        await writeAtomically(archive, '');
        result.saved = await saver.save();
      } catch (error) {
        removal = draftRemoval(codeOf(error), saver.hasDrafted, !!keep);
        throw error;
      } finally {
        await closeBackup(receipt);
        if (saver.mayHaveSavedInconsistent && !context.signal.aborted) await removeInconsistent(context, began);
        if (removal && !context.signal.aborted) await removeDrafts(context, removal);
      }
      result.isRepositoryNew = saver.isRepositoryNew;
      if (!isScheduled && (saver.isFirst || saver.isRepositoryNew)) remindOfPassword(context);
      if (saver.hasDrafted && !keep) await removeDrafts(context);
    },
  };

  const retain = (count: number): Step => ({
    id: 'backup.retain',
    title: `Delete this node's snapshots except the newest ${count}`,
    timeoutMs: BACKUP_TIMEOUT_MS,
    async apply(context) {
      try {
        const all = await listSnapshots(restic, context.signal);
        const { id, volumes, lacking } = result.saved;
        const made = { ...owner, id, withVolumes, isEmpty: volumes.length === 0, isIncomplete: lacking.length > 0 };
        const outdated = outdatedSnapshots(all, made, count);
        const drafts = all.filter((each) => each.isDraft && isOwnedBy(each, owner));
        const ids = [...outdated, ...drafts].map(({ id }) => id);
        if (ids.length > 0) await forget(ids, ['--prune'], context);
        result.deleted = outdated.map(({ id }) => id);
      } catch (error) {
        context.signal.throwIfAborted();
        const { code, message, evidence, fix } = toSlipwayError(error);
        const outcome = `The snapshot ${shortId(result.saved)} is saved, but the old ones could not be deleted.`;
        // Hosts that share a repository often block each other, so a lock is only a warning.
        if (codeOf(error) !== 'repository-locked')
          throw new SlipwayError(code, `${outcome} ${message}`, { evidence, fix });
        context.warn(
          'backup.retention',
          `${outcome} The next backup tries again. ${withEvidence(toSlipwayError(error))}`,
        );
      }
    },
  });
  return { save, retain: keep ? retain(keep) : undefined, result };
}
