// The `backup` part of a fleet file: one schedule and one repository for every host.

import { findRepository, handoffVariables } from '../backup/repository/access.ts';
import { collectCredentials, FLEET_FILES, isPasswordGiven } from '../backup/schedule/saved.ts';
import { download } from '../download/download.ts';
import { toolArtifact } from '../download/tools.ts';
import { type Caller, withOverrides } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { isSetIn } from '../settings/read.ts';
import { type Overrides, parseSetting } from '../settings/resolve.ts';
import { type FleetApplyContext, uploadArtifacts } from './host-steps.ts';
import type { FleetPlan, PlannedHost } from './plan.ts';
import { plannedTitles } from './remote.ts';

/** The input for `backup --schedule` on each host. It is sent on standard input. */
export interface FleetBackup {
  given: Overrides;
  environment: Record<string, string>;
  hasPassword: boolean;
}

/** Reads the secrets on this machine. Call it before any child is started, so that none inherits them. */
export async function readFleetBackup(caller: Caller, inFile: Overrides): Promise<FleetBackup> {
  const { schedule, repository, keep, withVolumes, maxFreeze } = inFile;
  if (schedule === 'off') return { given: { schedule }, environment: {}, hasPassword: true };
  const named = isSetIn(process.env, 'RESTIC_PASSWORD_FILE') && String(process.env.RESTIC_PASSWORD_FILE);
  const passwordFile =
    inFile.passwordFile ?? (named ? parseSetting('passwordFile', named, 'RESTIC_PASSWORD_FILE') : undefined);
  const hasPassword = isPasswordGiven({ passwordFile });
  const found = hasPassword ? await findRepository(withOverrides(caller, { repository, passwordFile })) : undefined;
  // The user's ~/.aws/credentials is sent to the hosts only if the user specified it.
  const isGuessed = (name: string): boolean => name === 'AWS_SHARED_CREDENTIALS_FILE' && !isSetIn(process.env, name);
  const all = Object.fromEntries(Object.entries(found?.variables ?? {}).filter(([name]) => !isGuessed(name)));
  const { variables, files } = collectCredentials(all, inFile);
  return {
    given: { schedule, repository, keep, withVolumes, maxFreeze },
    environment: { ...(found && handoffVariables({ variables })), [FLEET_FILES]: JSON.stringify(files) },
    hasPassword,
  };
}

/** A host that already has the schedule keeps its credentials, so a later run does not need them. */
export function requireBackupPassword({ given, hasPassword }: FleetBackup, { hosts }: FleetPlan): void {
  const lacking = hosts.find(({ report }) => report.backsUpTo !== given.repository);
  if (hasPassword || !lacking) return;
  throw usageError(
    'repository-no-password',
    `${lacking.host.id} needs the backup repository's password, and none was provided. No host was changed.`,
    "Set RESTIC_PASSWORD and the storage backend's variables, or set `password-file` under `backup` in the fleet file.",
  );
}

/**
 * The first host runs alone, because two hosts that initialized the repository at once would each create a different
 * key.
 */
export async function scheduleBackups(shared: FleetApplyContext, backup: FleetBackup): Promise<void> {
  const { run, plan } = shared;
  // After a failure, a new host may not have joined yet.
  const [first, ...others] = plan.hosts.filter(
    ({ host, isMember }) => !run.failures.has(host.id) && (isMember || run.failures.size === 0),
  );
  const attempt = (planned: PlannedHost): Promise<boolean> =>
    run.attempt(planned.host.id, scheduleStep(shared, planned, backup, planned === first));
  if (first && (await attempt(first))) await Promise.all(others.map(attempt));
}

function scheduleStep(shared: FleetApplyContext, planned: PlannedHost, backup: FleetBackup, isFirst: boolean): Step {
  const { run } = shared;
  const { host, remote, report, isMember } = planned;
  const isOff = backup.given.schedule === 'off';
  const what = isOff ? 'disable scheduled backups' : `schedule backups (${backup.given.schedule})`;
  const call = (more: Overrides, activity: Activity) =>
    remote.call(
      ['backup'],
      { ...backup.given, timeout: run.caller.overrides.timeout, ...more },
      activity,
      backup.environment,
    );
  return {
    id: `backup.${host.id}`,
    title: `${host.id}: ${what}`,
    async inspect(context) {
      if (!isMember && isOff) return 'done';
      // Without the password, only a host that already has these credentials can compute its plan.
      const canTell = isMember && (backup.hasPassword || report.backsUpTo === backup.given.repository);
      const steps = canTell ? (await call({ dryRun: true }, { ...context, warn: () => {} })).steps : undefined;
      const titles = (steps && plannedTitles(steps)) ?? [`Schedule backups (${backup.given.schedule})`];
      run.plan(host.id, titles);
      return doneIf(titles.length === 0);
    },
    async apply(context) {
      await uploadArtifacts(shared, planned, false, context);
      // As with k3s, restic is downloaded on this machine, so the hosts need no internet access.
      if (!isOff && !('bundle' in run.caller.overrides)) {
        const restic = toolArtifact('restic', run.settings, 'linux', report.facts.arch);
        const path = await run.payloads.once(restic.url, () => download(restic, run.settings, context));
        await remote.seedCache(new Map([[restic.url, await run.payloads.file(path)]]), context);
      }
      // The reminder about the password is the same from every host.
      const warn: Activity['warn'] = (id, text) => (isFirst || id !== 'backup.keep-password') && context.warn(id, text);
      await call({ yes: true }, { ...context, warn });
    },
  };
}
