import { type RoutingMode, routingMode } from '../apps/routing.ts';
import { type Finding, pass } from '../engine/findings.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { agentFindings } from './agent.ts';
import { componentFindings, exposureFindings } from './components.ts';
import { nodeFindings } from './nodes.ts';

export interface Status {
  routing: RoutingMode;
  findings: Finding[];
}

/** How a cluster is at this moment. It changes nothing, runs no program and contacts only the cluster. */
export async function statusOf(cluster: Cluster, settings: Settings, signal: AbortSignal): Promise<Status> {
  const kube = await cluster.kube(signal);
  const [version, routing] = await Promise.all([kube.version(), routingMode(kube, cluster.offers)]);
  const parts = await Promise.all([
    nodeFindings(kube),
    agentFindings(kube, cluster, settings, routing),
    componentFindings(kube, cluster.offers, settings),
    exposureFindings(kube, settings.monitoringNamespace),
  ]);
  const answers = pass('cluster', `The ${cluster.type} cluster answers at ${kube.connection.server}, with ${version}.`);
  return { routing, findings: [answers, ...parts.flat()] };
}
