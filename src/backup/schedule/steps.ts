import { join } from 'node:path';
import { findTool } from '../../download/tools.ts';
import { codeOf, NOTHING_CHANGED, SlipwayError } from '../../engine/errors.ts';
import { type Activity, doneIf, inspectStep, type Step } from '../../engine/plan.ts';
import { inScratchDirectory, writeAtomically } from '../../host/files.ts';
import { removeTimerStep, requireTimerPossible, timerStep, withTimersPath } from '../../host/timer.ts';
import type { Settings } from '../../settings/table.ts';
import { readHistory, updateHistory } from '../history.ts';
import { Restic } from '../repository/restic.ts';
import { listSnapshots } from '../repository/snapshots.ts';
import { type Calendar, overdueAfter, readCalendar, spreadOf } from './calendar.ts';
import { BACKUP_TIMER, readSchedule, type Schedule, withCopies } from './saved.ts';

const PROVE_WITHIN_MS = 900_000;

/** Throws unless this host can run that schedule. It changes nothing. */
export async function requireSchedulable(when: string, signal: AbortSignal): Promise<Calendar> {
  await requireTimerPossible(BACKUP_TIMER, 'Run `slipway backup --repository URL --keep N` from cron instead.', signal);
  return readCalendar(when, signal);
}

export function scheduleSteps(schedule: Schedule, calendar: Calendar, settings: Settings): Step[] {
  const { when, files } = schedule;
  const timer = timerStep(
    {
      name: BACKUP_TIMER,
      description: 'Back up this node to a restic repository',
      calendar: calendar.normalized,
      spreadSeconds: spreadOf(when),
      command: ['backup'],
      afterwards: ['backup', 'end-of-run'],
      // etcd must be running to take a snapshot.
      after: ['k3s.service'],
      saved: { ...files, json: `${JSON.stringify(schedule, null, 2)}\n` },
    },
    `Add the timer ${BACKUP_TIMER} (${when})`,
  );
  const isExpected = async (): Promise<boolean> =>
    (await readHistory()).overdueAt !== undefined && (await readSchedule().catch(() => undefined))?.when === when;
  const install: Step = {
    ...timer,
    inspect: async (context) => ((await isExpected()) ? inspectStep(timer, context) : 'needed'),
    async apply(context) {
      // Setting the same schedule again must not hide that its backups are overdue.
      if (!(await isExpected())) {
        const now = Date.now();
        await updateHistory({ overdueAt: overdueAfter(await readCalendar(when, context.signal), now) });
      }
      await timer.apply(context);
    },
  };

  const { address } = withCopies(schedule).repository;
  const prove: Step = {
    id: 'backup.repository',
    title: `Open or create ${address}, and test a write`,
    timeoutMs: PROVE_WITHIN_MS,
    async inspect(context) {
      if ((await inspectStep(install, context)) !== 'done') return 'needed';
      // A newer Slipway may pin a different restic version, and a fleet uploads restic only to a host that has steps to
      // run.
      if (!(await withTimersPath(context.signal, () => findTool('restic', settings)))) return 'needed';
      if (settings.dryRun) return 'done';
      const look = (restic: Restic): Promise<boolean> =>
        listSnapshots(restic, context.signal).then(
          () => true,
          (error) => (codeOf(error) === 'repository-missing' ? false : Promise.reject(error)),
        );
      return doneIf(await withTimerEnvironment(schedule, settings, context, look));
    },
    apply: (context) =>
      withTimerEnvironment(schedule, settings, context, async (restic) => {
        // `restic cat` takes a lock by writing and deleting a file, which tests write access.
        const open = (): Promise<void> =>
          restic.retryWhileLocked(context, () =>
            restic.run(['cat', 'config'], { signal: context.signal, isQuick: true }),
          );
        await open().catch(async (error) => {
          if (codeOf(error) !== 'repository-missing') throw error;
          if ((await readSchedule().catch(() => undefined))?.address === address) throw vanished(address);
          await restic.initialise(context);
          await open();
        });
      }),
  };
  return [prove, install];
}

function vanished(address: string): SlipwayError {
  const message = `The repository ${address}, which this host's schedule uses, no longer exists. ${NOTHING_CHANGED}`;
  return new SlipwayError('repository-missing', message, {
    fix: 'Check that its disk is mounted. If it is lost, `slipway backup --repository URL` on this host creates a new one.',
  });
}

/**
 * Runs `work` with the timer's PATH, the copied files and no SSH agent, so that what works now also works unattended.
 */
function withTimerEnvironment<T>(
  schedule: Schedule,
  settings: Settings,
  activity: Activity,
  work: (restic: Restic) => Promise<T>,
): Promise<T> {
  return inScratchDirectory(async (directory) => {
    for (const [name, text] of Object.entries(schedule.files)) await writeAtomically(join(directory, name), text);
    const { repository, settings: copies } = withCopies(schedule, (name) => join(directory, name));
    const variables = { ...repository.variables, SSH_AUTH_SOCK: '' };
    return withTimersPath(activity.signal, async () =>
      work(await Restic.of({ ...repository, variables }, { ...settings, ...copies }, activity)),
    );
  }, '/tmp/slipway-');
}

export function unscheduleStep(): Step {
  const timer = removeTimerStep(BACKUP_TIMER, `Remove the timer ${BACKUP_TIMER} and its credentials`);
  return {
    ...timer,
    inspect: async (context) =>
      (await readHistory()).overdueAt === undefined ? inspectStep(timer, context) : 'needed',
    async apply(context) {
      await timer.apply(context);
      // The failure is cleared, because no later run would resolve its alert.
      await updateHistory({ overdueAt: undefined, failure: undefined });
    },
  };
}
