import { addonFindings, exposureFindings } from '../addons/status.ts';
import { type RoutingMode, routingMode } from '../agent/routing.ts';
import { agentFindings } from '../agent/status.ts';
import { reportedExpiry } from '../distros/k3s/certificates/findings.ts';
import { type Finding, fail, pass, warn } from '../engine/findings.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { condition, isTrue, NODES, type Node } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';

export interface Status {
  routing: RoutingMode;
  findings: Finding[];
}

/** Reads the current status of a cluster. It changes nothing, starts no process and contacts only the cluster. */
export async function readStatus(cluster: Cluster, settings: Settings, signal: AbortSignal): Promise<Status> {
  const kube = await cluster.kube(signal);
  const routingRead = routingMode(kube, cluster.capabilities);
  const [version, routing, ...parts] = await Promise.all([
    kube.version(),
    routingRead,
    nodeFindings(kube, cluster.type === 'k3s' ? settings.nodeName : undefined),
    routingRead.then((mode) => agentFindings(kube, cluster, settings, mode)),
    addonFindings(kube, cluster.capabilities, settings),
    exposureFindings(kube, settings.monitoringNamespace),
  ]);
  const answers = pass(
    'cluster',
    `The ${cluster.type} cluster is reachable at ${kube.connection.server}, with ${version}.`,
  );
  return { routing, findings: [answers, ...parts.flat()] };
}

const STRAINS = ['MemoryPressure', 'DiskPressure', 'PIDPressure', 'NetworkUnavailable'];
const MOST_NAMED = 5;

/** Returns one finding for all the Ready nodes, and one for each node that has a problem. */
async function nodeFindings(kube: Kube, ownName?: string): Promise<Finding[]> {
  const nodes = await kube.list(NODES);
  if (nodes.length === 0) return [fail('nodes', 'The cluster has no nodes.', 'Start or join one.')];
  const ready = nodes.filter((node) => isTrue(node, 'Ready')).map(({ metadata }) => metadata.name);
  const names = ready.length <= MOST_NAMED ? `: ${ready.join(', ')}` : '';
  return [
    ...(ready.length > 0 ? [pass('nodes', `Nodes ready, ${ready.length} of ${nodes.length}${names}.`)] : []),
    ...nodes.flatMap((node) => {
      // This host's own certificates are read from their files.
      const expiry = node.metadata.name === ownName ? undefined : reportedExpiry(node);
      return expiry?.level === 'fail' ? [expiry] : [...nodeTroubles(node), ...(expiry ? [expiry] : [])];
    }),
  ];
}

export function nodeTroubles(node: Node): Finding[] {
  const { name } = node.metadata;
  const id = `node.${name}`;
  const look = `See \`kubectl describe node ${name}\``;
  if (!isTrue(node, 'Ready')) {
    const cause = condition(node, 'Ready')?.message ?? 'it has not reported yet';
    return [
      fail(id, `Node ${name} is not ready: ${cause}`, `${look}, and check that its machine and kubelet are running.`),
    ];
  }
  const strains = STRAINS.filter((type) => isTrue(node, type));
  if (strains.length > 0) return [fail(id, `Node ${name} has ${strains.join(' and ')}.`, `${look}.`)];
  return node.spec?.unschedulable ? [warn(id, `Node ${name} is cordoned.`, `Run \`kubectl uncordon ${name}\`.`)] : [];
}
