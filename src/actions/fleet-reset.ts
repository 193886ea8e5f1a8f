import type { Caller } from '../engine/caller.ts';
import { missedFindings, oneCluster } from '../fleet/checks.ts';
import { Control } from '../fleet/control.ts';
import { type FleetHost, readFleet } from '../fleet/file.ts';
import { primaryOf } from '../fleet/plan.ts';
import { resetFleet, saverFindings } from '../fleet/reset.ts';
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
  const apiAnswers = async ({ remote }: InspectedHost): Promise<boolean> =>
    !!(await new Control(remote.ssh).nodes(signal).catch(() => signal.throwIfAborted()));
  const unsaved = keepData ? await saverFindings(fleetRun.fleet.hosts[0] as FleetHost, reached, apiAnswers) : [];

  const ids = reached.filter(({ report }) => report.hasK3s).map(({ host }) => host.id);
  const data = ids.length > 0 ? ["every local volume on those hosts, and the agent's identity"] : [];
  const kept = keepData ? ' The data is kept, and the next `slipway fleet apply` takes it up again.' : '';
  return {
    findings: [...missedFindings(missed, true), ...(member ? oneCluster(reached, member) : []), ...unsaved],
    removes: [...ids.map((id) => `k3s on ${id}, and all that runs on it`), ...(keepData ? [] : data)],
    keeps: keepData ? data : [],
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
