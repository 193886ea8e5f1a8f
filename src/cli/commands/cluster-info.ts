import { installedRole } from '../../distros/k3s/layout.ts';
import { userEntries } from '../../distros/user-kubeconfig.ts';
import { commandLine } from '../../host/exec.ts';
import { isTrue } from '../../kube/objects.ts';
import { NODES } from '../../kube/resources.ts';
import { describeCluster } from '../../target/target.ts';
import { isK3sServer, ownServerUrl, showJoinLine } from '../join/invitation.ts';
import { table } from '../output/text.ts';
import type { Session } from '../session.ts';
import { requireRunning } from '../target/running.ts';
import { findTarget } from '../target/target.ts';

const HOW_TO_GROW = {
  k3d: 'To add a worker on this host, run `slipway add-worker`.',
  minikube: 'To add a worker on this host, run `slipway add-worker`.',
  kind: 'kind cannot add a node to a cluster: give --workers when you make one.',
  existing: 'Workers are added the way this cluster was made.\nFor k3s, run this command on a server.',
  k3s: 'This was a dry run: no join token was made.',
};

export async function run(session: Session): Promise<void> {
  session.readOnly();
  const target = await findTarget(session);
  const { cluster, settings } = target;
  if (cluster.type === 'k3s' && target.local && installedRole() === 'worker') {
    session.result.cluster = { type: 'k3s', role: 'worker', server: settings.server };
    return session.say(`This host is a worker of ${settings.server}.\nFor a join line, run this command on a server.`);
  }
  if (target.local) requireRunning(target.local);

  const kube = await cluster.kube(session.signal);
  const [version, nodes] = await Promise.all([kube.version(), kube.list(NODES)]);
  const server = isK3sServer(target) ? await ownServerUrl(target) : kube.connection.server;
  const ready = nodes.filter((node) => isTrue(node, 'Ready')).length;
  const entry = userEntries(target.receipt).at(-1);
  const [file, context] = [entry?.file ?? cluster.access.files.join(':'), entry?.context ?? kube.connection.context];
  session.result.cluster = { type: cluster.type, server, version, nodes: nodes.length, ready };
  session.result.kubeconfig = { file, context };
  session.say(
    table(
      [
        ['Cluster', describeCluster(target)],
        ['API', `${server} (${version})`],
        ['Nodes', `${ready} of ${nodes.length} Ready`],
      ],
      '',
    ),
  );
  // Only the variable takes a list of files.
  const kubectl = file.includes(':')
    ? `KUBECONFIG=${commandLine([file])} kubectl`
    : commandLine(['kubectl', '--kubeconfig', file]);
  session.say(`\nUse the cluster:\n  ${kubectl} ${commandLine(['--context', context, 'get', 'nodes'])}`);
  if (isK3sServer(target) && !settings.dryRun) await showJoinLine(session, target);
  else session.say(`\n${HOW_TO_GROW[cluster.type]}`);
}
