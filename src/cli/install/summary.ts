import { readAgent } from '../../apps/pipeops/live.ts';
import { describeRouting, routingMode } from '../../apps/routing.ts';
import { commandLine } from '../../host/exec.ts';
import { fold, paint } from '../output/streams.ts';
import type { Session } from '../session.ts';
import type { Target } from '../target/target.ts';
import { describeCluster } from './overview.ts';

/** Says what was verified, and how to go on. */
export async function summarize(session: Session, target: Target, componentLines: string[]): Promise<void> {
  const { cluster, settings, local } = target;
  const kube = await cluster.kube(session.signal);
  const say = (text: string): void => session.say(fold('stdout', text, 0));
  session.say();

  if (settings.agent) {
    const [{ state }, routing] = await Promise.all([
      readAgent(kube, settings.namespace),
      routingMode(kube, cluster.offers),
    ]);
    const clusterId = settings.verify ? state?.data?.cluster_id : undefined;
    session.result.agent = { registered: settings.verify, clusterId, namespace: settings.namespace };
    session.result.routing = routing;
    const outcome = settings.verify
      ? `The agent on ${describeCluster(target)} is registered with PipeOps as ${settings.clusterName}.`
      : `The agent on ${describeCluster(target)} is deployed, not registered: --no-verify was given.`;
    say(paint('stdout', 'bold', outcome));
    if (clusterId) say(`Cluster ID: ${clusterId}`);
    say(`Routing: ${describeRouting(routing)}`);
  } else {
    say(paint('stdout', 'bold', `Ready: ${describeCluster(target)}, with no PipeOps agent; --agent adds it.`));
  }
  for (const line of componentLines) session.say(line);
  if (!local) return;

  const ports = settings.ingress === false ? undefined : local.distro.ingressPorts?.(local.site);
  if (ports) say(`Ingress: http://localhost:${ports.http} and https://localhost:${ports.https}`);

  const { userEntries } = await import('../../distros/user-kubeconfig.ts');
  const entry = userEntries(target.receipt).at(-1);
  if (!entry) return;
  session.result.kubeconfig = entry;
  // k3s's own kubectl reads its root-only file unless it is told another.
  session.say(
    `\nUse the cluster:\n  ${commandLine(['kubectl', '--kubeconfig', entry.file, '--context', entry.context, 'get', 'nodes'])}`,
  );
}
