import { pollUntil } from '../../../engine/async.ts';
import type { Activity } from '../../../engine/plan.ts';
import { fullImageName } from '../../../host/image-name.ts';
import { withoutCredentials } from '../../../host/proxy.ts';
import type { Distro, LocalCluster } from '../../distro.ts';
import { containerDistro } from '../container-distro.ts';
import { freeIngressPorts } from '../distro-config.ts';
import { asEnvironment, nodeProxy, saveProxy } from '../proxy.ts';
import { digestOf, overruled } from '../record.ts';
import { runTool, type ToolOptions } from '../run-tool.ts';
import { clusterOf, isRunning, listContainers, type NodeContainer, runtime, runtimeOf } from '../runtime.ts';
import { kindConfig, nodeImageOf, VOLUME_PATH, workersOf } from './config.ts';

const NODE_POLL_MS = 2_000;

function runKind(site: LocalCluster, args: string[], activity: Activity, options: ToolOptions = {}): Promise<string> {
  const env = { KIND_EXPERIMENTAL_PROVIDER: runtimeOf(site.facts), ...options.env };
  return runTool('kind', site, [...args, '--name', site.name], activity, { ...options, env });
}

function containersOf({ facts, name }: LocalCluster, signal: AbortSignal): Promise<NodeContainer[]> {
  return listContainers(facts, `io.x-k8s.kind.cluster=${name}`, signal);
}

function withRole(containers: NodeContainer[], role: string): NodeContainer[] {
  return containers.filter(({ labels }) => labels['io.x-k8s.kind.role'] === role);
}

/** The nodes that will run pods, once kind has made them all and is about to run kubeadm. */
async function preparedNodes(site: LocalCluster, signal: AbortSignal): Promise<NodeContainer[] | undefined> {
  const containers = await containersOf(site, signal);
  const workers = withRole(containers, 'worker');
  // kind keeps pods off the control plane once there is a worker.
  const nodes = workers.length > 0 ? workers : withRole(containers, 'control-plane');
  if (!nodes[0]) return undefined;
  await runtime(site.facts, ['exec', nodes[0].name, 'test', '-f', '/kind/kubeadm.conf'], { signal });
  return nodes;
}

async function pullImage(site: LocalCluster, image: string, { signal, progress }: Activity): Promise<void> {
  progress('Waiting for the nodes');
  const nodes = await pollUntil(() => preparedNodes(site, signal).catch(() => undefined), signal, NODE_POLL_MS);
  const pull = ['ctr', '--namespace=k8s.io', 'images', 'pull', '--hosts-dir=/etc/containerd/certs.d'];
  progress(`Pulling ${image}`);
  await Promise.all(
    nodes.map(({ name }) => runtime(site.facts, ['exec', name, ...pull, fullImageName(image)], { signal })),
  );
}

export const kind: Distro = containerDistro({
  type: 'kind',
  capabilities: { ingress: false, metricsServer: false, loadBalancer: false },
  volumePathInNodes: VOLUME_PATH,
  followsRegistryFiles: true,
  makeWritesKubeconfig: true,
  workers: ({ settings }) => workersOf(settings),
  nodeImage: ({ settings }) => nodeImageOf(settings),
  pullImage,

  shape(site) {
    kindConfig(site);
    const { distroConfig, kindWorkers } = site.settings;
    return {
      '--distro-config': digestOf(distroConfig, 'distribution config'),
      KIND_WORKERS: overruled(kindWorkers, site),
    };
  },

  async find(site, signal) {
    const containers = await containersOf(site, signal);
    return clusterOf(site, {
      servers: withRole(containers, 'control-plane'),
      workers: withRole(containers, 'worker'),
      helpers: withRole(containers, 'external-load-balancer'),
    });
  },

  async make(site, activity) {
    const proxy = await nodeProxy(site, activity.signal);
    // kind repeats its proxy variables on Docker's command line, so a password reaches containerd by a file.
    const hasProxy = await saveProxy(site.key, proxy);
    const ports = await freeIngressPorts(site.settings);
    // No --wait: it only polls, and exits with 0 when its time runs out.
    await runKind(site, ['create', 'cluster', '--config', '-'], activity, {
      input: JSON.stringify(kindConfig(site, ports, hasProxy)),
      env: asEnvironment(withoutCredentials(proxy)),
    });
    return ports;
  },

  async start(site, { signal }) {
    const idle = (await containersOf(site, signal)).filter((container) => !isRunning(container));
    // One at a time and by name, the control plane first, so that each tends to get its former address.
    for (const { name, status } of idle.sort((a, b) => a.name.localeCompare(b.name))) {
      await runtime(site.facts, [status === 'paused' ? 'unpause' : 'start', name], { signal });
    }
  },

  kubeconfig: (site, activity) => runKind(site, ['get', 'kubeconfig'], activity, { quiet: true }),
  importImage: async (site, archive, activity) =>
    void (await runKind(site, ['load', 'image-archive', archive], activity)),
  delete: async (site, activity) => void (await runKind(site, ['delete', 'cluster'], activity)),
});
