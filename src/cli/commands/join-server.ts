import { etcdMembers, quorumWarning } from '../../distros/k3s/join/quorum.ts';
import { ADMIN_KUBECONFIG } from '../../distros/k3s/layout.ts';
import { addEntryStep } from '../../distros/user-kubeconfig.ts';
import { Kube } from '../../kube/client.ts';
import { NODES } from '../../kube/resources.ts';
import { joinCluster } from '../join/join.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const site = await joinCluster(session, 'server');
  if (!site) return;
  await session.run([addEntryStep(site, ADMIN_KUBECONFIG)], { receipt: site.receipt });
  const kube = (await Kube.connect({ files: [ADMIN_KUBECONFIG] })).until(session.signal);
  // k3s labels a server a moment after it is Ready.
  const names = etcdMembers(await kube.list(NODES)).map(({ metadata }) => metadata.name);
  const servers = new Set([...names, site.settings.nodeName]).size;
  session.result.servers = servers;
  const warning = quorumWarning(servers);
  if (warning) session.warn(warning);
}
