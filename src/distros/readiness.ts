import { explained, pollUntil, withTimeout } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import { describeDaemon } from '../host/facts/daemon.ts';
import type { Cluster } from '../kube/cluster.ts';
import { condition, isTrue, NODES, type Node, PODS, type Pod } from '../kube/objects.ts';
import { troubleWatcher } from '../kube/pod-trouble.ts';
import { waitFor } from '../kube/watch.ts';
import type { LocalCluster, StartWatch } from './distro.ts';
import { isDisabled, sourcedOptions } from './k3s/in-force.ts';
import { hasDnsService, requireOwnParts } from './k3s/own-parts.ts';
import { startTimeoutMs } from './k3s/start.ts';

const DNS_PODS = { namespace: 'kube-system', labels: 'k8s-app=kube-dns' };
const PROBE_MS = 5_000;

/** Waits until the API responds, after the distribution has reported that it started. */
export function apiStep(site: LocalCluster, cluster: Cluster, startWatch?: StartWatch): Step {
  const isUp = async (signal: AbortSignal): Promise<boolean> => {
    const kube = await cluster.kube(signal);
    await kube.text({ path: '/readyz', signal: withTimeout(PROBE_MS, signal), noRetry: true });
    return !startWatch || startWatch.isNodeAlive(kube, site.settings.nodeName ?? '', signal);
  };
  return {
    id: 'cluster.api',
    title: 'Wait for the Kubernetes API',
    timeoutMs: cluster.type === 'k3s' ? startTimeoutMs(site.settings) : undefined,
    bookkeeping: true,
    inspect: async ({ signal }) => doneIf(await isUp(signal).catch(() => false)),
    apply: watched(startWatch, async ({ signal, progress }) => {
      const look = async (): Promise<boolean | undefined> =>
        (await isUp(signal)) || void progress('The kubelet has not reported its status');
      const wait = pollUntil(() => look().catch((error) => void progress(messageOf(error), 'raw')), signal);
      const { runtime } = site.facts;
      // A tunnel to another machine's daemon cannot be distinguished from a virtual machine on this host.
      await explained(wait, signal, () =>
        cluster.type !== 'k3s' && runtime?.inVm
          ? `The ports that ${describeDaemon(runtime.program, runtime.daemon ?? {})} publishes must reach this machine's loopback`
          : undefined,
      );
    }),
  };
}

/** Waits until pods can run and resolve names. */
export function readyStep(site: LocalCluster, cluster: Cluster, startWatch?: StartWatch): Step {
  // With k3s, nodes on other machines are not this run's responsibility. With other types, every node is local.
  const isLocal = ({ metadata }: Node): boolean => cluster.type !== 'k3s' || metadata.name === site.settings.nodeName;
  const nodesReady = (nodes: Node[]): boolean => {
    const local = nodes.filter(isLocal);
    return local.length > 0 && local.every((node) => isTrue(node, 'Ready'));
  };
  const dnsReady = (pods: Pod[]): boolean => pods.some((pod) => isTrue(pod, 'Ready'));
  const options = () => (cluster.type === 'k3s' ? sourcedOptions() : new Map());
  // The user's own DNS server does not have CoreDNS's labels.
  const hasOwnDns = (): boolean => isDisabled(options(), 'coredns');
  return {
    id: 'cluster.ready',
    title: 'Wait for the nodes and cluster DNS',
    bookkeeping: true,
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const [nodes, pods] = await Promise.all([kube.list(NODES), kube.list(PODS, DNS_PODS)]);
      return doneIf(nodesReady(nodes) && (hasOwnDns() ? await hasDnsService(kube) : dnsReady(pods)));
    },
    apply: watched(startWatch, async ({ signal, progress }) => {
      const kube = await cluster.kube(signal);
      await requireOwnParts(kube, options(), site.settings);
      await waitFor(kube, NODES, {}, (nodes) => {
        if (nodesReady(nodes)) return true;
        const late = nodes.filter(isLocal).find((node) => !isTrue(node, 'Ready'));
        if (late) progress(`${late.metadata.name}: ${condition(late, 'Ready')?.message}`, 'raw');
        else progress('The node has not registered');
        return false;
      });
      if (hasOwnDns()) {
        progress('No Service has port 53');
        return void (await pollUntil(() => hasDnsService(kube), signal, 1_000));
      }
      // The agent connects only once. If it cannot resolve the API's name at that time, it never retries.
      const troubleWith = troubleWatcher(kube);
      const hasDns = async (pods: Pod[]): Promise<boolean> => {
        if (dnsReady(pods)) return true;
        progress((pods[0] && (await troubleWith(pods[0]))) ?? 'Cluster DNS is starting');
        return false;
      };
      await waitFor(kube, PODS, DNS_PODS, hasDns, { recheckMs: 2_000 });
    }),
  };
}

export function watched(startWatch: StartWatch | undefined, wait: Step['apply']): Step['apply'] {
  return (context) => startWatch?.during((signal) => wait({ ...context, signal }), context.signal) ?? wait(context);
}
