import ipaddr from 'ipaddr.js';
import type { Kube } from '../kube/client.ts';
import type { Capabilities } from '../kube/cluster.ts';
import { NODES, SERVICES } from '../kube/objects.ts';

export type RoutingMode = 'private' | 'public';

/** The agent checks only the first of these Services that exists. */
const INGRESS_SERVICES = [
  'pipeops-system/traefik',
  'ingress-nginx/ingress-nginx-controller',
  'kube-system/traefik',
  'traefik/traefik',
  'kube-system/rke2-ingress-nginx-controller',
];
const PRIVATE_NAME = /^(internal-|localhost$)|\.(local|localhost|internal|lan|home\.arpa)$/i;

/**
 * Accepts only addresses that are known to be routable, since an agent that wrongly skips its tunnel is unreachable.
 */
export function isPublicAddress(address: string): boolean {
  return ipaddr.isValid(address) ? ipaddr.process(address).range() === 'unicast' : !PRIVATE_NAME.test(address);
}

/**
 * Returns public if the ingress controller has a public address, and otherwise private. Only the cluster is queried.
 */
export async function routingMode(kube: Kube, offers?: Capabilities): Promise<RoutingMode> {
  const services = await kube.list(SERVICES);
  const [ingress] = INGRESS_SERVICES.flatMap((name) =>
    services.filter(({ metadata }) => `${metadata.namespace}/${metadata.name}` === name),
  );
  const given = (ingress?.status?.loadBalancer?.ingress ?? []).slice(0, 1).map((at) => at.ip ?? at.hostname);
  // In a new cluster, the bundled load balancer has not assigned an address yet. It will assign a node's address.
  const isStarting = given.length === 0 && offers?.ours && offers.ingress && offers.loadBalancer;
  const addresses = isStarting ? await nodeAddresses(kube) : given;
  return addresses.some((address) => address && isPublicAddress(address)) ? 'public' : 'private';
}

export function describeRouting(mode: RoutingMode, ingressSync: boolean): string {
  if (!ingressSync) return 'off, so apps get no PipeOps address. --ingress-sync turns it on';
  return mode === 'public'
    ? "public (direct): traffic goes straight to the ingress controller's load balancer"
    : "private (tunnel): the ingress controller has no public address, so traffic goes through the agent's tunnel";
}

async function nodeAddresses(kube: Kube): Promise<string[]> {
  const addresses = (await kube.list(NODES)).flatMap(({ status }) => status?.addresses ?? []);
  return addresses.filter(({ type }) => type.endsWith('IP')).map(({ address }) => address);
}
