import type { FleetRun } from '../fleet/run.ts';
import { count } from '../preflight/check.ts';
import type { Action } from './action.ts';

export type FleetWork = Omit<Action, 'target'>;

/** Shows the heading before any host is contacted, and closes the run whether it succeeds or fails. */
export function fleetAction(run: FleetRun, planWork: (run: FleetRun) => Promise<FleetWork>): Action {
  const target = `the ${count(run.fleet.hosts.length, 'host')} in ${run.fleet.path}`;
  return {
    target,
    settings: run.settings,
    json: { hosts: run },
    plan: undefined,
    next: async () => ({ target, ...(await planWork(run)) }),
    cleanUp: () => run.close(),
  };
}
