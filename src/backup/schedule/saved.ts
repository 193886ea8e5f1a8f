// The settings and credentials of a scheduled backup, as they are stored on the host. They include secrets.

import * as z from 'zod/mini';
import { type Caller, withOverrides } from '../../engine/caller.ts';
import { NOTHING_CHANGED, SlipwayError, usageError } from '../../engine/errors.ts';
import { parseVersioned, writtenByNewer } from '../../engine/stored.ts';
import { readText } from '../../host/files.ts';
import { isRoot } from '../../host/paths.ts';
import { proxyEnvironment } from '../../host/proxy.ts';
import { hasTimer, savedFile } from '../../host/timer.ts';
import { readUserFile } from '../../settings/input.ts';
import { type Environment, isSetIn } from '../../settings/read.ts';
import type { Overrides } from '../../settings/resolve.ts';
import { storedSettings } from '../../settings/stored.ts';
import { locate } from '../../target/known.ts';
import {
  credentialVariables,
  FILE_NAME,
  givenVariables,
  HANDED_OVER,
  handoffVariables,
  type Repository,
  repositoryOf,
} from '../repository/access.ts';

export const BACKUP_TIMER = 'slipway-backup';
export const SCHEDULE_FORMAT = 1;
/** A fleet passes `files` in this variable, as JSON. Child processes do not inherit it. */
export const FLEET_FILES = 'SLIPWAY_BACKUP_FILES';
const FILE_SETTINGS = ['caFile', 'sftpKey', 'sftpKnownHosts'] as const;

const texts = z.record(z.string().check(z.regex(/^\w+$/)), z.string());

const schedule = z.object({
  format: z.literal(SCHEDULE_FORMAT),
  /** As the user wrote it. */
  when: z.string(),
  /** What to back up, how many backups to keep, and the mirror if it differs from the host's saved mirror. */
  settings: storedSettings,
  /** restic's variables, except those that refer to a file. */
  variables: texts.check(z.refine((each) => !!each.RESTIC_REPOSITORY && !!each.RESTIC_PASSWORD)),
  /**
   * The content of each file, by the variable or setting that referred to it. The original file may be deleted later.
   */
  files: texts,
  /** The proxy variables, and the paths of the CA certificates. */
  environment: texts,
});

export type Schedule = Omit<z.infer<typeof schedule>, 'settings'> & { settings: Overrides };
export type ScheduleCredentials = Pick<Schedule, 'variables' | 'files'>;

export function parseSchedule(text: string): Schedule {
  const where = savedFile(BACKUP_TIMER);
  const parsed = parseVersioned(text, schedule, SCHEDULE_FORMAT, writtenByNewer('schedule-too-new', where));
  if (parsed) return parsed as Schedule;
  throw new SlipwayError('schedule-damaged', `The backup schedule in ${where} is damaged or missing.`, {
    fix: 'Set it again with `slipway backup --schedule WHEN --repository URL` and the password.',
  });
}

/** Only root can read the schedule. Reading it marks its secrets for redaction. */
export async function readSchedule(): Promise<(Schedule & Pick<Repository, 'address'>) | undefined> {
  const text = await readText(savedFile(BACKUP_TIMER));
  // A timer without its file has a damaged schedule. It must fail instead of writing archives to the root directory.
  if (text === undefined && !(await hasTimer(BACKUP_TIMER))) return undefined;
  const saved = parseSchedule(text ?? '');
  proxyEnvironment(saved.environment);
  return { ...saved, address: repositoryOf(saved.variables).address };
}

/** Reads each file that the repository's variables or these settings refer to. */
export function collectCredentials(all: Repository['variables'], settings: Overrides): ScheduleCredentials {
  const { variables, files }: ScheduleCredentials = { variables: {}, files: {} };
  const read = (path: string): string => readUserFile(path, 'file for the backup');
  for (const [name, value] of Object.entries(all)) {
    if (name === 'RESTIC_CACHE_DIR') continue;
    if (name === 'RESTIC_CACERT') files[name] = value.split(',').map(read).join('\n');
    // A token file is not copied, because its issuer refreshes it and a copy would expire.
    else if (FILE_NAME.test(name) && !name.endsWith('_TOKEN_FILE')) files[name] = read(value);
    else variables[name] = value;
  }
  for (const key of FILE_SETTINGS) if (settings[key]) files[key] = read(settings[key]);
  return { variables, files };
}

/** The repository and the settings, with each file at the path of its copy. */
export function withCopies(
  { variables, files }: ScheduleCredentials,
  pathOf = (name: string): string => savedFile(BACKUP_TIMER, name),
): { repository: Repository; settings: Overrides } {
  const { settings = [], others = [] } = Object.groupBy(Object.keys(files), (name) =>
    FILE_SETTINGS.some((key) => key === name) ? 'settings' : 'others',
  );
  const paths = (names: string[]) => Object.fromEntries(names.map((name) => [name, pathOf(name)]));
  return { repository: repositoryOf({ ...variables, ...paths(others) }), settings: paths(settings) };
}

/**
 * For a run that uses the schedule's saved credentials. Throws if `environment` has different ones, because the user
 * may expect those to be used.
 */
export function refuseIgnoredCredentials(
  saved: ScheduleCredentials & Pick<Repository, 'address'>,
  environment: Environment,
): void {
  const { variables, files } = collectCredentials(givenVariables(saved.address, credentialVariables(environment)), {});
  const kept = { ...saved.variables, ...saved.files };
  const names = Object.entries({ ...variables, ...files }).flatMap(([name, text]) => (kept[name] === text ? [] : name));
  if (names.length === 0) return;
  throw usageError(
    'bad-setting',
    `The credentials in ${names.join(', ')} differ from those saved with the schedule, and would be ignored. ${NOTHING_CHANGED}`,
    'To replace the saved credentials, pass --repository, --keep, the password and all the keys. To keep them, unset those variables.',
  );
}

export function isPasswordGiven({ passwordFile }: Overrides): boolean {
  return !!passwordFile || ['RESTIC_PASSWORD', 'RESTIC_PASSWORD_COMMAND'].some((name) => isSetIn(process.env, name));
}

/**
 * If this host has a schedule and the user specifies no other repository, the returned caller has the schedule's
 * repository, credentials and settings. `findRepository` then finds them.
 */
export async function withSchedule(caller: Caller): Promise<Caller> {
  const { repository: named, output, context, kubeconfig, clusterType, name } = caller.settings;
  const isElsewhere = output || context || kubeconfig || !['auto', 'k3s'].includes(clusterType);
  // After a handoff to root, the user's credentials are in a separate variable.
  const hasOwn = isPasswordGiven(caller.settings) || isSetIn(process.env, HANDED_OVER);
  if (isElsewhere || isSetIn(process.env, 'RESTIC_REPOSITORY_FILE') || (named && (hasOwn || !isRoot()))) return caller;
  if (!(await hasTimer(BACKUP_TIMER))) return caller;
  if (name && (await locate(caller.settings))?.type !== 'k3s') return caller;

  await caller.requireRoot("The backup schedule's credentials need root");
  const saved = await readSchedule();
  if (!saved || (named && ![saved.address, saved.variables.RESTIC_REPOSITORY].includes(named))) return caller;
  const { repository, settings } = withCopies(saved);
  for (const [name, value] of Object.entries(saved.environment))
    if (!process.env[name.toLowerCase()]) process.env[name] ||= value;
  Object.assign(process.env, handoffVariables(repository));
  return withOverrides(caller, {
    ...saved.settings,
    ...settings,
    ...caller.overrides,
    clusterType: 'k3s',
    repository: repository.variables.RESTIC_REPOSITORY,
  });
}
