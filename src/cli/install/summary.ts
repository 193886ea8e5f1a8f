import { readAgent } from '../../apps/pipeops/live.ts';
import { describeRouting, routingMode } from '../../apps/routing.ts';
import { commandLine } from '../../host/exec.ts';
import { fold, paint } from '../output/streams.ts';
import type { Session } from '../session.ts';
import type { Target } from '../target/target.ts';
import { describeCluster } from './overview.ts';
import type { Prepared } from './prepare.ts';

/** Says what was verified, and how to go on. */
export async function summarize(session: Session, target: Target, components: Prepared['summary']): Promise<void> {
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

  const entry = local && (await import('../../distros/user-kubeconfig.ts')).userEntries(target.receipt).at(-1);
  // k3s's own kubectl reads its root-only file unless it is told another, and the current context may be another cluster.
  const file = entry?.file ?? (local ? cluster.access.files[0] : settings.kubeconfig);
  const context = entry?.context ?? cluster.access.context;
  const kubectl = commandLine([
    'kubectl',
    ...(file ? ['--kubeconfig', file] : []),
    ...(context ? ['--context', context] : []),
  ]);
  for (const line of await components(kubectl)) session.say(line);

  const ports = settings.ingress === false ? undefined : local?.distro.ingressPorts?.(local.site);
  if (ports) say(`Ingress: http://localhost:${ports.http} and https://localhost:${ports.https}`);
  if (!entry) return;
  session.result.kubeconfig = entry;
  session.say(`\nUse the cluster:\n  ${kubectl} get nodes`);
}
