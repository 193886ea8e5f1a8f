import { readAgent } from '../../agent/live.ts';
import { describeRouting, routingMode } from '../../agent/routing.ts';
import { usersKubectl } from '../../distros/user-kubectl.ts';
import { commandLine } from '../../host/exec.ts';
import { describeCluster, type Target } from '../../target/target.ts';
import { fold, paint } from '../output/streams.ts';
import type { Session } from '../session.ts';
import { isOnPath, kubectlLine } from './kubectl-line.ts';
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
      routingMode(kube, cluster.capabilities),
    ]);
    const clusterId = settings.verify ? state?.data?.cluster_id : undefined;
    session.result.agent = { registered: settings.verify, clusterId, namespace: settings.namespace };
    session.result.routing = routing;
    const outcome = settings.verify
      ? `The agent on ${describeCluster(target)} is registered with PipeOps as ${settings.clusterName}.`
      : `The agent on ${describeCluster(target)} is deployed, not registered: --no-verify was given.`;
    say(paint('stdout', 'bold', outcome));
    if (clusterId) say(`Cluster ID: ${clusterId}`);
    say(`Routing: ${describeRouting(routing, settings.ingressSync)}`);
  } else {
    say(paint('stdout', 'bold', `Ready: ${describeCluster(target)}, with no PipeOps agent; --agent adds it.`));
  }

  const entry = local && (await import('../../distros/user-kubeconfig.ts')).userEntries(target.receipt).at(-1);
  const program = usersKubectl();
  // The current context may be another cluster.
  const file = entry?.file ?? (local ? cluster.access.files[0] : settings.kubeconfig);
  const context = entry?.context ?? cluster.access.context;
  const kubectl = commandLine([
    program && !isOnPath(program) ? program : 'kubectl',
    ...(file ? ['--kubeconfig', file] : []),
    ...(context ? ['--context', context] : []),
  ]);
  for (const line of await components(kubectl)) session.say(line);

  const ports = settings.ingress === false ? undefined : local?.distro.ingressPorts?.(local.site);
  if (ports) say(`Ingress: http://localhost:${ports.http} and https://localhost:${ports.https}`);
  if (local && !entry) return;
  session.result.kubeconfig = entry;
  const access = entry ? { files: [entry.file], context } : cluster.access;
  const setUp = program && (await kubectlLine(program, access, cluster.type === 'k3s'));
  session.result.kubectl = { path: program, setUp };
  if (!program) say('\nThis machine has no kubectl, and none could be downloaded. Install one, or run this again.');
  session.say(`\nUse the cluster:\n  ${program && !setUp ? 'kubectl' : kubectl} get nodes`);
  if (setUp) session.say(`For plain \`kubectl\` to use it, run:\n  ${setUp}`);
}
