// Records the result of a backup, and reports it in `status`.

import { EXIT, messageOf, SlipwayError, withEvidence } from '../../engine/errors.ts';
import { type Finding, fail, pass, skip, warn } from '../../engine/findings.ts';
import type { Activity } from '../../engine/plan.ts';
import { redact } from '../../engine/redact.ts';
import { TIMER_VARIABLE } from '../../host/systemd.ts';
import { isTimerOn } from '../../host/timer.ts';
import { count } from '../../preflight/check.ts';
import { type BackupHistory, readHistory, updateHistory } from '../history.ts';
import { overdueAfter, readCalendar } from './calendar.ts';
import { BACKUP_TIMER, readSchedule } from './saved.ts';

const JOURNAL = `\`journalctl -u ${BACKUP_TIMER}\``;

/** systemd's ID of this run, if the timer started it. */
export const timerRun = (): string | undefined => (process.env[TIMER_VARIABLE] ? process.env.INVOCATION_ID : undefined);

type Warner = Pick<Activity, 'warn'>;

/** A failure to write the record, such as on a full disk, must not fail the backup or hide why it failed. */
const note = (change: BackupHistory, { warn }: Warner): Promise<void> =>
  updateHistory(change).catch((error) => warn('backup.record', `The outcome was not recorded: ${messageOf(error)}`));

export async function recordSuccess(
  made: { to: string; isComplete: boolean; tookMs: number; lacking?: string[] },
  warner: Warner,
): Promise<void> {
  const { to, isComplete, tookMs, lacking } = made;
  const at = Date.now();
  const schedule = await readSchedule().catch(() => undefined);
  const standsIn = schedule?.address === to && (isComplete || schedule.settings.withVolumes === false);
  const calendar = standsIn ? await readCalendar(schedule.when).catch(() => undefined) : undefined;
  // A schedule with no future time is allowed to become overdue, because it takes no more backups.
  await note(
    {
      success: { at, to, tookMs },
      ...(lacking && { lacking: lacking.length > 0 ? lacking : undefined }),
      ...(calendar && { overdueAt: overdueAfter(calendar, at, tookMs) }),
    },
    warner,
  );
}

/**
 * A usage error or an interruption of a manual run is not recorded, because the user has seen it and no alert is
 * needed.
 */
export async function recordFailure(error: SlipwayError, warner: Warner): Promise<void> {
  const run = timerRun();
  if (!run && (error.exitCode === EXIT.usage || error.exitCode === EXIT.interrupted)) return;
  await note({ failure: { at: Date.now(), message: redact(`${error.message} [${error.code}]`), run } }, warner);
}

/** Records the failure of a timer run that could not record it itself. systemd passes the result in variables. */
export async function recordEndOfRun(): Promise<void> {
  const { SERVICE_RESULT: result = 'success', EXIT_CODE: how, EXIT_STATUS: status } = process.env;
  const run = timerRun();
  if (result === 'success' || (await readHistory()).failure?.run === run) return;
  const ending = how === 'exited' ? `exit code ${status}` : `${result}${status ? ` (${status})` : ''}`;
  await updateHistory({ failure: { at: Date.now(), message: `The timer's run ended with ${ending}.`, run } });
}

/** Call this as root, on a k3s server or worker. */
export async function backupFindings(signal: AbortSignal): Promise<Finding[]> {
  const history = await readHistory();
  try {
    const schedule = await readSchedule();
    const isOn = !!schedule && (await isTimerOn(BACKUP_TIMER, signal));
    return judgeBackups(history, schedule && { when: schedule.when, isOn }, Date.now());
  } catch (error) {
    signal.throwIfAborted();
    const isKnown = error instanceof SlipwayError;
    return [
      fail('backup.timer', isKnown ? withEvidence(error) : messageOf(error), isKnown ? error.fix : `See ${JOURNAL}.`),
    ];
  }
}

export function judgeBackups(
  { success, failure, overdueAt, lacking }: BackupHistory,
  schedule: { when: string; isOn: boolean } | undefined,
  now: number,
): Finding[] {
  const last = success
    ? `The last backup was taken ${ago(now - success.at)}, to ${success.to}.`
    : 'No backup has been taken on this host.';
  const findings: Finding[] = [];
  if (!schedule) {
    const hint = 'No backups are scheduled. To schedule them, run `slipway backup --schedule daily --repository URL`.';
    findings.push((success ? pass : skip)('backup.age', `${last} ${hint}`));
  } else if (overdueAt !== undefined && now > overdueAt) {
    const fix = `See ${JOURNAL} for the cause, fix it, then run \`slipway backup\`.`;
    findings.push(fail('backup.age', `The scheduled backup (${schedule.when}) is overdue. ${last}`, fix));
  } else {
    findings.push(pass('backup.age', `${last} Backups are scheduled: ${schedule.when}.`));
  }
  if (failure && failure.at > (success?.at ?? 0)) {
    const fix = `${failure.run ? `See ${JOURNAL}. ` : ''}Fix the cause, then run the backup again.`;
    findings.push(warn('backup.failed', `A backup failed ${ago(now - failure.at)}: ${failure.message}`, fix));
  }
  if (lacking?.length) {
    const message = `The last backup of the volumes does not include these PVCs, whose directories were missing: ${lacking.join(', ')}.`;
    const fix =
      'Mount their disk, or restore or delete those PVCs, then back up again. Until then, --keep deletes no complete backup.';
    findings.push(warn('backup.incomplete', message, fix));
  }
  if (schedule && !schedule.isOn) {
    const fix = 'Run `slipway backup --schedule WHEN` to start it, or `slipway backup --schedule off` to remove it.';
    findings.push(warn('backup.timer', `The timer ${BACKUP_TIMER} is not running, so no backups are taken.`, fix));
  }
  return findings;
}

function ago(ms: number): string {
  const minutes = Math.floor(ms / 60_000);
  if (minutes < 1) return 'less than a minute ago';
  if (minutes < 120) return `${count(minutes, 'minute')} ago`;
  return `${minutes < 48 * 60 ? count(Math.floor(minutes / 60), 'hour') : count(Math.floor(minutes / 1440), 'day')} ago`;
}
