import { SlipwayError } from '../../engine/errors.ts';
import type { Target } from '../../target/target.ts';
import type { Session } from '../session.ts';
import { findTarget } from '../target/target.ts';

/** The cluster that an app command is about, which has to be running. */
export async function runningTarget(session: Session): Promise<Target> {
  const target = await findTarget(session);
  if (target.apiReachable) return target;
  throw new SlipwayError('cluster-unreachable', `The ${target.cluster.type} cluster is not running.`, {
    fix: 'Start it with `slipway install`, which also takes --app, or name another with --context.',
  });
}
