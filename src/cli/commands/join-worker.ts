import { joinCluster } from '../join/join.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const site = await joinCluster(session, 'worker');
  if (site) session.say(`To test its pod network, run \`slipway verify-node ${site.settings.nodeName}\` on a server.`);
}
