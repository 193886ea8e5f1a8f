import { takeBundle } from '../bundle/take.ts';
import { type Caller, withIntent } from '../engine/caller.ts';
import { chooseTarget } from '../target/open.ts';
import { type Action, changing } from './action.ts';
import { clusterPlan } from './install.ts';
import { checkTarget, fitToHost, refuseUnfinishedUninstall } from './install-checks.ts';
import { requireKeptData } from './install-steps.ts';

/**
 * Runs an install only until the API is reachable. The fleet then joins its other hosts, and runs `install` for the
 * rest.
 */
export async function run(started: Caller): Promise<Action> {
  const { caller, bundle } = await takeBundle(withIntent(started, 'install'), { changes: true });
  const target = await fitToHost(caller, await chooseTarget(caller, { changes: true }), bundle);
  refuseUnfinishedUninstall(target);
  await requireKeptData(target, caller.warn);
  const { cluster, settings, local, apiReachable } = target;
  return {
    ...changing(target),
    // The Lease cannot be acquired until the API responds.
    cluster: apiReachable ? cluster : undefined,
    ...(await checkTarget(caller, target, settings.online || (local?.state === 'absent' && !settings.bundle))),
    plan: clusterPlan(target, bundle),
  };
}
