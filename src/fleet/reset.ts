import { SlipwayError } from '../engine/errors.ts';
import { type Finding, fail } from '../engine/findings.ts';
import { type Activity, doneIf, type Step } from '../engine/step.ts';
import type { Overrides } from '../settings/overrides.ts';
import type { FleetHost } from './file.ts';
import type { RemoteSlipway } from './remote.ts';
import type { FleetRun, InspectedHost } from './run.ts';

/** Takes k3s off a host, and sees that it has gone. */
export async function removeK3s(
  remote: RemoteSlipway,
  command: string[],
  given: Overrides,
  activity: Activity,
): Promise<void> {
  await remote.call(command, { ...given, clusterType: 'k3s', force: true, uninstallCluster: true }, activity);
  if ((await remote.inspect({}, activity)).facts.k3sRole) {
    throw new SlipwayError('not-removed', 'k3s there was not set up by Slipway, and stays.', {
      fix: 'Remove it with its own uninstall script, if you mean to.',
    });
  }
  // Kept settings may name the files that were sent.
  if (!given.keepData) await remote.removeFiles(activity.signal);
}

/** No other server can save the claims in its place, since the next apply makes the cluster on the first. */
export async function saverFindings(
  first: FleetHost,
  reached: InspectedHost[],
  apiAnswers: (server: InspectedHost) => Promise<boolean>,
): Promise<Finding[]> {
  const saver = reached.find(({ host }) => host === first);
  if (saver && !reached.some(({ report }) => report.hasK3s)) return [];
  let able: FleetHost | undefined;
  for (const each of reached) {
    const { host, report } = each;
    if (!able && host.role === 'server' && report.cluster && (await apiAnswers(each))) able = host;
  }
  // With no API left, what an interrupted reset has saved lets it be finished.
  if (able ? able === first : saver?.report.hasKept) return [];
  const memberTrouble = saver?.report.cluster ? 'its API does not answer' : 'it is no member of the cluster';
  return [
    fail(
      'fleet.keep-data',
      `The first server, ${first.id}, is the one to save the claims, and ${saver ? memberTrouble : 'it cannot be reached'}.`,
      able
        ? `List ${able.id} first, for this reset and for the next apply.`
        : 'Bring it back, or list a working server first.',
    ),
  ];
}

/** With --keep-data the first server goes first: it saves every claim while the API is up, and is the one to restore them. */
export async function resetFleet(run: FleetRun, reached: InspectedHost[]): Promise<void> {
  const { keepData } = run.settings;
  const step = ({ host, remote, report }: InspectedHost, command: string[]): Step => ({
    id: `reset.${host.id}`,
    title: `${host.id}: remove k3s${keepData ? ', keeping the data' : ' and its volumes'}`,
    inspect: async () => doneIf(!report.hasK3s),
    apply: (context) => removeK3s(remote, command, { keepData, timeout: run.caller.overrides.timeout }, context),
  });
  const saver = keepData ? reached.find(({ host }) => host === run.fleet.hosts[0]) : undefined;
  if (saver && !(await run.attempt(saver.host.id, step(saver, ['uninstall'])))) return;
  const others = reached.filter((each) => each !== saver);
  await Promise.all(others.map((each) => run.attempt(each.host.id, step(each, ['fleet', 'leave-host']))));
}
