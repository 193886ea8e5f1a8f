import { createReadStream } from 'node:fs';
import { BACKUP_TIMEOUT_MS, createBackup, serverWithData } from '../backup/create.ts';
import { datastoreKind } from '../backup/datastore.ts';
import type { Backup } from '../backup/format.ts';
import type { Freeze } from '../backup/freeze.ts';
import { findRepository, type Repository, withRepository } from '../backup/repository/access.ts';
import { describeBytes, shortId } from '../backup/repository/snapshots.ts';
import { requireSafePlace, snapshotSteps } from '../backup/repository/steps.ts';
import { recordFailure, recordSuccess, timerRun } from '../backup/schedule/outcome.ts';
import { withSchedule } from '../backup/schedule/saved.ts';
import { temporaryArchive } from '../backup/source.ts';
import { CLUSTER_STARTED } from '../distros/distro.ts';
import { externalDatastore } from '../distros/k3s/external-datastore.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import type { Caller } from '../engine/caller.ts';
import { codeOf, messageOf, SlipwayError, toSlipwayError, usageError } from '../engine/errors.ts';
import type { Plan } from '../engine/plan.ts';
import { outputFile } from '../host/archive.ts';
import { commandLine } from '../host/exec.ts';
import { badOutput } from '../host/writable.ts';
import { listed } from '../preflight/check.ts';
import { PIPE } from '../settings/parsers.ts';
import { findTarget } from '../target/open.ts';
import {
  describeCluster,
  describeTarget,
  k3sSite,
  needsStarting,
  type Target,
  withSettings,
} from '../target/target.ts';
import { type Action, type NextCommand, type Report, statusCommand } from './action.ts';
import { startFirst } from './install-steps.ts';
import { recoveryOf } from './recovery.ts';

/** The parts of a backup that depend on its destination. */
type Destination = (target: Target) => { to: string; plan: Plan; report(): Promise<Report>; lacking?(): string[] };

export async function run(asked: Caller): Promise<Action | Report> {
  const { schedule, repository } = asked.settings;
  if (schedule) return (await import('./backup-schedule.ts')).run(asked, schedule);
  try {
    const caller = await withSchedule(asked);
    return await backUpNow(caller, caller !== asked && !repository);
  } catch (error) {
    if (timerRun()) await recordFailure(toSlipwayError(error), asked);
    throw error;
  }
}

async function backUpNow(given: Caller, isScheduled: boolean): Promise<Action> {
  const repository = await chosenRepository(given);
  const caller = repository ? withRepository(given, repository) : given;
  if (!repository) requireArchiveSettings(caller);
  const found = await findTarget(caller);
  const { dryRun, dataDir } = found.settings;
  const destination = await (repository
    ? toRepository(caller, found, repository, isScheduled)
    : toArchive(caller, found));
  const server = await serverWithData(found);
  const hasVolumes = !!server || (!!repository && !!k3sSite(found) && installedRole() === 'worker');
  if (!hasVolumes) acceptAgentOnly(caller, found);
  const withVolumes = hasVolumes && (found.settings.withVolumes ?? !!repository);

  const backUp = async (opened: Target): Promise<Action> => {
    const target = withSettings(opened, { withVolumes });
    const { to, plan, report, lacking } = destination(target);
    const began = Date.now();
    const isRecorded = !!k3sSite(target);
    // A server with an external datastore never backs up volumes, so its backup is complete without them.
    const isComplete = withVolumes || (isRecorded && !!externalDatastore(dataDir));
    const succeeded = (): Promise<void> =>
      recordSuccess({ to, isComplete, tookMs: Date.now() - began, lacking: lacking?.() }, caller);
    return {
      target: describeTarget(target),
      settings: target.settings,
      recovery: recoveryOf(target.receipt, target.transactions),
      overview: [withVolumes && 'Pods that write to volumes are frozen briefly while the last changes are copied.'],
      plan,
      nextCommands: [repository ? verifyCommand(caller, repository.address) : statusCommand(target)],
      async onFailure(error, { steps }) {
        // The backup is recorded as successful even if the old snapshots could not be deleted.
        if (isRecorded && steps.some(({ id, outcome }) => id === 'backup.snapshot' && outcome === 'changed'))
          await succeeded();
        if (isRecorded) await recordFailure(error, caller);
        return error;
      },
      async report() {
        if (isRecorded) await succeeded();
        return report();
      },
    };
  };
  // A killed backup can leave k3s stopped. etcd must be running to take a snapshot, but SQLite can be copied while k3s
  // is stopped.
  const isEtcdLeftStopped = server?.receipt.isUnfinished(CLUSTER_STARTED) && (await datastoreKind(dataDir)) === 'etcd';
  return isEtcdLeftStopped && needsStarting(found) && !dryRun ? startFirst(caller, found, backUp) : backUp(found);
}

/**
 * RESTIC_REPOSITORY may be set for other tools, so --output takes precedence over it, like any flag over a variable.
 */
export async function chosenRepository(caller: Caller): Promise<Repository | undefined> {
  const { settings, sources } = caller;
  if (!settings.output) return findRepository(caller);
  const [ofOutput, ofRepository] = [sources.output?.source, sources.repository?.source];
  if (settings.repository && ofOutput === ofRepository)
    throw usageError('bad-usage', '--output and --repository cannot be used together.', 'Pass only one of the two.');
  return ofRepository === 'flag' ? findRepository(caller) : undefined;
}

function requireArchiveSettings({ settings, sources }: Caller): void {
  if (settings.keep && sources.keep?.source === 'flag')
    throw usageError('bad-usage', '--keep applies only to the snapshots in a repository.', 'Pass --repository too.');
  if (settings.output !== PIPE) return;
  if (settings.json) throw badOutput('--json and `--output -` both need standard output.', 'Pass only one of the two.');
  if (process.stdout.isTTY) {
    const fix = 'Pipe the output to another command, or pass a file name to --output.';
    throw badOutput('Standard output is a terminal, and the archive contains every Secret in the cluster.', fix);
  }
}

async function toRepository(
  { lock }: Caller,
  found: Target,
  repository: Repository,
  isScheduled: boolean,
): Promise<Destination> {
  // The lock is needed because the backups of all clusters copy their files to the same directory.
  await lock();
  await requireSafePlace(repository, found);
  const { address } = repository;
  return (target) => {
    const { withVolumes = false } = target.settings;
    const { save, retain, result } = snapshotSteps(target, repository, { withVolumes, isScheduled });
    const report = async (): Promise<Report> => {
      const { backup, isRepositoryNew, deleted, saved } = result;
      const { id, bytes, addedBytes, freeze } = saved;
      const volumes = saved.volumes.map(({ directory }) => directory);
      return {
        json: {
          backup: { repository: address, snapshot: id, ...toJson(backup, volumes, freeze), bytes, addedBytes, deleted },
        },
        text: [
          isRepositoryNew && `\nThere was no repository at ${address}, so Slipway created one.`,
          `\nThe snapshot ${shortId(saved)} contains ${describeContents(backup, volumes)}.`,
          withVolumes && volumes.length === 0 && 'This host has no volumes.',
          `It added ${describeBytes(addedBytes ?? 0)} to ${address}.${describeFreeze(freeze)}`,
          deleted.length > 0 && `Deleted: ${deleted.map((each) => shortId({ id: each })).join(', ')}.`,
        ],
      };
    };
    return { to: address, plan: [save, retain], report, lacking: withVolumes ? () => result.saved.lacking : undefined };
  };
}

/** A repository from a variable or the schedule is found again without the flag. */
function verifyCommand({ sources }: Caller, repository: string): NextCommand {
  const flags = sources.repository && sources.repository.source !== 'variable' ? ['--repository', repository] : [];
  return [commandLine(['slipway', 'backup', 'verify', ...flags]), 'Test the newest backup'];
}

async function toArchive({ note }: Caller, { settings }: Target): Promise<Destination> {
  const file = settings.output === PIPE ? undefined : await outputFile(settings, 'backup');
  return (target) => {
    const { withVolumes } = target.settings;
    let made: Awaited<ReturnType<typeof createBackup>>;
    return {
      to: file?.path ?? 'standard output',
      plan: {
        id: 'backup.write',
        title: file ? `Back up to ${file.path} and verify the archive` : 'Back up to standard output',
        timeoutMs: BACKUP_TIMEOUT_MS,
        async apply(context) {
          // The archive is written to a file and verified first, even when the destination is a pipe.
          const path = file?.path ?? (await temporaryArchive());
          made = await createBackup(target, path, { withVolumes, owner: file?.owner }, context);
          if (!file) await sendToPipe(path, context.signal);
        },
      },
      async report() {
        const { backup, freeze } = made;
        const volumes = backup.k3s?.volumeFolders ?? [];
        const lacks =
          backup.k3s && !withVolumes ? ' It contains no volumes. To include them, pass --with-volumes.' : '';
        const caution = backup.k3s
          ? ' It is not encrypted and contains every Secret in the cluster. Keep it private, and store it on another machine.'
          : '';
        const text = `\n${file?.path ?? 'The archive'} contains ${describeContents(backup, volumes)}.${lacks}${caution}${describeFreeze(freeze)}`;
        if (!file) note(text);
        return { json: { backup: { path: file?.path, ...toJson(backup, volumes, freeze) } }, text: [file && text] };
      },
    };
  };
}

/** Only `process.stdout` waits when the pipe is full. Another stream on the same descriptor would fail. */
async function sendToPipe(path: string, signal: AbortSignal): Promise<void> {
  process.stdout.on('error', () => {});
  for await (const bytes of createReadStream(path, { signal })) {
    const error = await new Promise((resolve) => process.stdout.write(bytes, resolve));
    if (!error) continue;
    if (codeOf(error) === 'ENOSPC') throw error;
    throw new SlipwayError(
      'bad-output',
      'The command that reads the backup exited before it had read the whole archive.',
      {
        evidence: messageOf(error),
        fix: 'Fix the error that it reported, then run the backup again.',
      },
    );
  }
}

function toJson({ k3s }: Backup, volumes: string[], freeze: Freeze | undefined): object {
  return { k3s: k3s?.version, datastore: k3s?.datastore, volumes, frozenPods: freeze?.pods, frozenMs: freeze?.ms };
}

function describeContents({ k3s, identity }: Backup, volumes: string[]): string {
  const contents = [
    k3s && `the datastore (${k3s.datastore}) and token of k3s ${k3s.version}`,
    'the settings',
    identity && "the agent's identity",
    ...volumes.map((directory) => `the volumes in ${directory}`),
  ];
  return listed(contents.filter((each) => each !== undefined));
}

function describeFreeze(freeze: Freeze | undefined): string {
  if (!freeze?.pods) return '';
  return ` ${freeze.pods === 1 ? 'One pod was' : `${freeze.pods} pods were`} frozen for ${(freeze.ms / 1000).toFixed(2)} s.`;
}

function acceptAgentOnly({ warn }: Caller, target: Target): void {
  const { local, receipt, previous, settings } = target;
  if (receipt.cluster.role === 'worker' || (local ? local.state === 'absent' : !previous.agentImage)) {
    throw new SlipwayError('nothing-to-back-up', 'There is no k3s server and no PipeOps agent to back up here.', {
      fix: "Run this command on a k3s server, or select the cluster with --context. For a worker's volumes, pass --repository.",
    });
  }
  const reason = `Slipway cannot back up the datastore of ${describeCluster(target)}`;
  if (settings.withVolumes)
    throw usageError('bad-setting', `${reason}, and volumes cannot be restored without it.`, 'Omit --with-volumes.');
  warn('backup.agent-only', `${reason}, so this backup contains only the settings and the agent's identity.`);
}
