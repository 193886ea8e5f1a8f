// `backup --schedule`, and what its timer runs after each backup.

import { thawLeftovers } from '../backup/freeze.ts';
import { credentialVariables, findRepository, withRepository } from '../backup/repository/access.ts';
import { remindOfPassword, requireSafePlace } from '../backup/repository/steps.ts';
import { spreadOf } from '../backup/schedule/calendar.ts';
import { recordEndOfRun } from '../backup/schedule/outcome.ts';
import {
  BACKUP_TIMER,
  collectCredentials,
  FLEET_FILES,
  readSchedule,
  refuseIgnoredCredentials,
  SCHEDULE_FORMAT,
  type Schedule,
  withSchedule,
} from '../backup/schedule/saved.ts';
import { requireSchedulable, scheduleSteps, unscheduleStep } from '../backup/schedule/steps.ts';
import { externalDatastore } from '../distros/k3s/external-datastore.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import type { Caller } from '../engine/caller.ts';
import { NOTHING_CHANGED, usageError } from '../engine/errors.ts';
import { describeTime, parseJson, withoutUnset } from '../engine/values.ts';
import { proxyEnvironment } from '../host/proxy.ts';
import { hasTimer } from '../host/timer.ts';
import type { Environment } from '../settings/read.ts';
import type { Overrides } from '../settings/resolve.ts';
import { findTarget, openTarget } from '../target/open.ts';
import { K3S } from '../target/select.ts';
import { k3sSite, type Target } from '../target/target.ts';
import { type Action, changing, type Report } from './action.ts';

/** Passes the user's credentials to the root process, because only root can compare them with the saved credentials. */
const OFFERED = 'SLIPWAY_OFFERED_KEYS';

export async function run(given: Caller, when: string): Promise<Action | Report> {
  if (given.settings.output)
    throw usageError('bad-setting', 'A schedule writes to a repository, not to a file.', 'Omit --output.');
  if (when === 'off') return unschedule(given);

  const calendar = await requireSchedulable(when, given.signal);
  const caller = await withCredentials(given);
  const repository = await findRepository(caller);
  if (!repository) {
    const fix = 'Pass --repository URL, with its password in --password-file or RESTIC_PASSWORD.';
    throw usageError('bad-setting', `A schedule needs a repository. ${NOTHING_CHANGED}`, fix);
  }
  const target = await ownK3s(withRepository(caller, repository));
  await requireSafePlace(repository, target);
  const { address } = repository;
  const { settings, previous } = target;
  const external = externalDatastore(settings.dataDir);
  // If --repository is set, saved options are not reused, so that a fleet file or a script fully defines the schedule.
  const { keep, withVolumes, maxFreeze }: Overrides = given.settings.repository ? given.overrides : caller.overrides;
  if (external && withVolumes) {
    const message = `The cluster's datastore is ${external.description}, which Slipway cannot back up, and volumes cannot be restored without it. ${NOTHING_CHANGED}`;
    throw usageError('bad-setting', message, 'Pass --no-with-volumes. In a fleet file, omit `with-volumes`.');
  }
  if (external) {
    const text = `The cluster's datastore is ${external.description}, so these backups contain only the settings and the agent's identity: no datastore, no token and no volumes.`;
    caller.warn('backup.agent-only', text);
  }
  // A value that equals the host's saved setting is not copied, so that the timer follows later changes to the setting.
  const unlessRemembered = (key: 'mirror' | 'caFile') => (settings[key] === previous[key] ? undefined : settings[key]);
  const { variables, files } = collectCredentials(repository.variables, {
    ...settings,
    caFile: unlessRemembered('caFile'),
  });
  const { SSL_CERT_FILE, SSL_CERT_DIR } = process.env;
  const schedule: Schedule = {
    format: SCHEDULE_FORMAT,
    when,
    settings: withoutUnset({ keep, withVolumes, maxFreeze, mirror: unlessRemembered('mirror') }),
    variables: sorted(variables),
    files: sorted({ ...files, ...parseJson<Schedule['files']>(process.env[FLEET_FILES]) }),
    environment: withoutUnset({ ...proxyEnvironment(), SSL_CERT_FILE, SSL_CERT_DIR }) as Schedule['environment'],
  };

  const earlier = await readSchedule().catch(() => undefined);
  const isPasswordNew = earlier?.variables.RESTIC_PASSWORD !== variables.RESTIC_PASSWORD;
  const next = new Date(calendar.next[0] ?? 0).toISOString().replace('.000', '');
  const spread = spreadOf(when);
  return {
    ...onHost(target),
    json: { schedule: { when, next, repository: address, keep, timer: `${BACKUP_TIMER}.timer` } },
    plan: scheduleSteps(schedule, calendar, settings),
    nextCommands: [
      ['slipway backup', 'Create a backup now'],
      ['slipway backup verify', 'Test the newest backup'],
    ],
    async report() {
      if (isPasswordNew) remindOfPassword(caller);
      const kept = keep ? `The newest ${keep} are kept.` : 'All are kept, because --keep is not set.';
      const delay = spread ? `, or up to ${spread / 60} minutes later` : '';
      return {
        text: [
          `\nBackups of this host to ${address} are scheduled: ${when}. ${kept}`,
          `The next backup starts at ${describeTime(next)}${delay}.`,
        ],
      };
    },
  };
}

async function withCredentials(given: Caller): Promise<Caller> {
  const offered = parseJson<Environment>(process.env[OFFERED]) ?? credentialVariables(process.env);
  const offering: Caller = {
    ...given,
    requireRoot: (why, decided, environment) =>
      given.requireRoot(why, decided, { ...environment, [OFFERED]: JSON.stringify(offered) }),
  };
  const caller = await withSchedule(offering);
  const saved = caller !== offering && (await readSchedule());
  if (saved) refuseIgnoredCredentials(saved, offered);
  return caller;
}

/** Sorts the keys, so that the same schedule always produces the same file. */
const sorted = (texts: Record<string, string>): Record<string, string> =>
  Object.fromEntries(Object.entries(texts).sort(([a], [b]) => (a < b ? -1 : 1)));

/** Nothing in the cluster changes, so its Lease is not needed. */
const onHost = (target: Target) => ({ ...changing(target), cluster: undefined });

async function ownK3s(caller: Caller): Promise<Target> {
  const { clusterType, context, kubeconfig, name } = caller.settings;
  const isNamed = clusterType !== 'auto' || context || kubeconfig || name;
  const target = installedRole() && (await (isNamed ? findTarget(caller) : openTarget(caller, K3S)));
  if (target && k3sSite(target)) return target;
  throw usageError(
    'schedule-not-k3s',
    `Only the k3s on this host can be backed up on a schedule${target ? ', and another cluster was selected' : ', and there is none'}. ${NOTHING_CHANGED}`,
    'Run this command on a k3s server or worker. For any other cluster, run `slipway backup --repository URL` from cron.',
  );
}

async function unschedule(caller: Caller): Promise<Action | Report> {
  const json = { schedule: null };
  const none = { json, text: ['No backups are scheduled on this host.'] };
  if (!installedRole() && !(await hasTimer(BACKUP_TIMER))) return none;
  await caller.requireRoot('Changing a systemd timer needs root');
  const target = await openTarget(caller, K3S);
  const address = (await readSchedule().catch(() => undefined))?.address;
  const stays = `The backups in ${address} are kept. The saved password is deleted, so you will need your own copy of it to read them.`;
  return {
    ...onHost(target),
    json,
    overview: [address && stays],
    consent: address ? {} : undefined,
    plan: unscheduleStep(),
    report: async () => none,
  };
}

/** Takes no lock, because the run that just ended may have been waiting for the lock. */
export async function endOfRun({ isLocked }: Caller): Promise<Report> {
  if (!(await isLocked())) await thawLeftovers();
  await recordEndOfRun();
  return {};
}
