import type { Session } from '../session.ts';
import { openTarget } from '../target/target.ts';
import { uninstall } from './uninstall.ts';

/**
 * An uninstall that neither asks nor wakes the API. On one server of several, that would change the volumes of a
 * cluster which lives on, or bring back a member that was just removed.
 */
export async function run(session: Session): Promise<void> {
  session.overrides.uninstallCluster = true;
  const target = await openTarget(session, { type: 'k3s', name: 'k3s' });
  await uninstall(session, { ...target, apiReachable: false });
}
