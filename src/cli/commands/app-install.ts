import { installApp, readRequests } from '../apps/install.ts';
import { DRY_RUN_OVER, runningTarget } from '../legacy.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const requests = await readRequests(session, session.operands);
  const target = await runningTarget(session);
  session.note(`Using the cluster of context ${(await target.cluster.kube(session.signal)).connection.context}.`);
  for (const request of requests) await installApp(session, target, request);
  if (session.settings.dryRun) session.say(`\n${DRY_RUN_OVER}`);
}
