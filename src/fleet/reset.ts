import { SlipwayError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/step.ts';
import type { Given } from '../settings/given.ts';
import type { Remote } from './remote.ts';
import type { FleetRun } from './run.ts';
import type { Survey, Surveyed } from './survey.ts';

/** Takes k3s off a host, and sees that it has gone. */
export async function removeK3s(remote: Remote, command: string[], given: Given, activity: Activity): Promise<void> {
  await remote.call(command, { ...given, clusterType: 'k3s', force: true, uninstallCluster: true }, activity);
  if ((await remote.inspect({}, activity)).facts.k3sRole) {
    throw new SlipwayError('not-removed', 'k3s there was not set up by Slipway, and stays.', {
      fix: 'Remove it with its own uninstall script, if you mean to.',
    });
  }
  // Kept settings may name the files that were sent.
  if (!given.keepData) await remote.removeFiles(activity.signal);
}

/** With --keep-data the first server goes first: it saves every claim while the API is up, and is the one to restore them. */
export async function resetFleet(run: FleetRun, { reached, remoteOf }: Survey): Promise<void> {
  const { keepData } = run.settings;
  const step = ({ host, report }: Surveyed, command: string[]): Step => ({
    id: `reset.${host.id}`,
    title: `${host.id}: remove k3s${keepData ? ', keeping the data' : ' and its volumes'}`,
    inspect: async () => doneIf(!report.hasK3s),
    apply: (context) => removeK3s(remoteOf(host), command, { keepData, timeout: run.given.timeout }, context),
  });
  const saver = keepData ? reached.find(({ host }) => host === run.fleet.hosts[0]) : undefined;
  if (saver && !(await run.attempt(saver.host.id, step(saver, ['uninstall'])))) return;
  const others = reached.filter((each) => each !== saver);
  await Promise.all(others.map((each) => run.attempt(each.host.id, step(each, ['fleet', 'leave-host']))));
}
