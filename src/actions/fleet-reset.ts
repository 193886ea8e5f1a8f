import type { Caller } from '../engine/caller.ts';
import { type Finding, fail } from '../engine/findings.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import { Control } from '../fleet/control.ts';
import { type FleetHost, readFleet } from '../fleet/file.ts';
import { missedFindings, oneCluster, primaryOf } from '../fleet/plan.ts';
import { FleetRun, type InspectedHost } from '../fleet/run.ts';
import type { Action } from './action.ts';
import { type FleetWork, fleetAction } from './fleet-action.ts';

export async function run(caller: Caller): Promise<Action> {
  return fleetAction(new FleetRun(caller, 'fleet reset', readFleet(caller.settings.fleetFile)), planReset);
}

async function planReset(fleetRun: FleetRun): Promise<FleetWork> {
  const { keepData, dryRun } = fleetRun.settings;
  const { signal } = fleetRun.caller;
  const { reached, missed } = await fleetRun.inspect(() => ({}));
  const member = [primaryOf(reached) ?? [], reached].flat().find(({ report }) => report.cluster);
  if (member) await fleetRun.lockCluster(member, reached);
  const apiAnswers = async ({ remote }: InspectedHost): Promise<boolean> =>
    !!(await new Control(remote.ssh).nodes(signal).catch(() => signal.throwIfAborted()));
  const unsaved = keepData ? await saverFindings(fleetRun.fleet.hosts[0] as FleetHost, reached, apiAnswers) : [];

  const ids = reached.filter(({ report }) => report.hasK3s).map(({ host }) => host.id);
  const data = ids.length > 0 ? ["every local volume on those hosts, and the cluster's identity"] : [];
  const kept = keepData ? ' The data is kept, and the next `slipway fleet apply` reattaches it.' : '';
  return {
    findings: [...missedFindings(missed, true), ...(member ? oneCluster(reached, member) : []), ...unsaved],
    removes: [...ids.map((id) => `k3s on ${id}, and all its workloads`), ...(keepData ? [] : data)],
    keeps: keepData ? data : [],
    nextCommands: [[fleetRun.commandLine('apply'), 'Create the cluster again']],
    plan(runPlan) {
      fleetRun.begin(runPlan, missed);
      return resetFleet(fleetRun, reached);
    },
    async next() {
      const error = fleetRun.failure();
      return { error, text: [!error && !dryRun && (ids.length > 0 ? `\nRemoved.${kept}` : '\nNothing to remove.')] };
    },
  };
}

/** Only the first server can save the PVCs, because the next `fleet apply` creates the cluster on that server. */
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
  // If no API is reachable, the reset can still finish when an interrupted reset has already saved the PVCs.
  if (able ? able === first : saver?.report.hasKept) return [];
  const memberTrouble = saver?.report.cluster ? 'its API is unreachable' : 'it is not a member of the cluster';
  return [
    fail(
      'fleet.keep-data',
      `PVCs are saved from the first server, ${first.id}, but ${saver ? memberTrouble : 'it cannot be reached'}.`,
      able
        ? `List ${able.id} first, for this reset and for the next apply.`
        : 'Recover that server, or list a working server first.',
    ),
  ];
}

/**
 * With --keep-data, the first server is reset first. It saves every PVC while the API is still up, and restores them
 * later.
 */
async function resetFleet(run: FleetRun, reached: InspectedHost[]): Promise<void> {
  const { keepData } = run.settings;
  const step = ({ host, remote, report }: InspectedHost, command: string[]): Step => ({
    id: `reset.${host.id}`,
    title: `${host.id}: remove k3s${keepData ? ', keeping the data' : ' and its volumes'}`,
    inspect: async () => doneIf(!report.hasK3s),
    apply: (context) => remote.removeK3s(command, { keepData, timeout: run.caller.overrides.timeout }, context),
  });
  const saver = keepData ? reached.find(({ host }) => host === run.fleet.hosts[0]) : undefined;
  if (saver && !(await run.attempt(saver.host.id, step(saver, ['uninstall'])))) return;
  const others = reached.filter((each) => each !== saver);
  await Promise.all(others.map((each) => run.attempt(each.host.id, step(each, ['fleet', 'leave-host']))));
}
