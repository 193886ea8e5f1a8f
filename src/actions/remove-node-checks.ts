// Checks whether a node can be removed from its cluster, and what the user should know first.

import { apiPortOf, sourcedOptions } from '../distros/k3s/in-force.ts';
import { etcdMembers, isServerNode, quorumWarning, quorumWithout } from '../distros/k3s/join/membership.ts';
import { reach } from '../distros/k3s/join/reach.ts';
import { serverUrl } from '../distros/k3s/join/token.ts';
import { bareHost } from '../download/proxy.ts';
import { NOTHING_CHANGED, SlipwayError } from '../engine/errors.ts';
import { type Finding, fail, warn } from '../engine/findings.ts';
import { fullName, type NodeContents } from '../kube/node-contents.ts';
import { isTrue, type KubeObject, type Node } from '../kube/objects.ts';
import { listed } from '../preflight/check.ts';
import type { Target } from '../target/target.ts';

export const BUDGET_CHECK = 'node.disruption-budget';

const addressesOf = ({ status }: Node): string[] => status?.addresses?.map(({ address }) => address) ?? [];

/**
 * A Node is still reported as Ready for almost a minute after its host goes down, so a server contacts the other
 * servers directly.
 */
export async function serversDown({ cluster }: Target, nodes: Node[], signal: AbortSignal): Promise<Set<string>> {
  const down = await Promise.all(
    etcdMembers(nodes).map(async (node) => {
      const address = node.status?.addresses?.find(({ type }) => type === 'InternalIP')?.address;
      if (cluster.type !== 'k3s' || !address) return isTrue(node, 'Ready') ? [] : node.metadata.name;
      const server = serverUrl(address, String(apiPortOf(sourcedOptions())));
      return reach(server, signal).then(
        () => [],
        () => node.metadata.name,
      );
    }),
  );
  signal.throwIfAborted();
  return new Set(down.flat());
}

/** Throws if the cluster cannot work without the node, or if the node cannot be removed from this host. */
export function requireRemovable(
  node: Node,
  nodes: Node[],
  { cluster, settings, server, local }: Pick<Target, 'cluster' | 'settings' | 'server' | 'local'>,
  down: Set<string>,
): void {
  const { name } = node.metadata;
  const refusal = (code: string, message: string, fix: string): SlipwayError =>
    new SlipwayError(code, `${message} ${NOTHING_CHANGED}`, { fix });
  if (isServerNode(node) && nodes.filter(isServerNode).length === 1) {
    const fix = 'To remove the whole cluster, run `slipway uninstall --uninstall-cluster` on its host.';
    throw refusal('node-is-last-server', `${name} is the cluster's only server.`, fix);
  }
  if (cluster.type === 'k3s' && name === settings.nodeName)
    throw refusal('node-is-this-host', `${name} is this host.`, 'Run the same command on another server.');
  if (!isServerNode(node)) return;
  if (server && addressesOf(node).includes(bareHost(new URL(server).hostname))) {
    const fix = 'Run the same command on another server.';
    throw refusal('node-is-this-host', `${name} is the server through which this command reaches the cluster.`, fix);
  }
  if (local ? cluster.type !== 'k3s' : !node.status?.nodeInfo?.kubeletVersion.includes('+k3s')) {
    const message = `${name} is a control-plane node, which Slipway removes only from k3s.`;
    throw refusal('node-not-removable', message, 'Remove it with the tool that created the cluster.');
  }
  if (quorumWithout(name, nodes, down) !== 'lost') return;
  const message = `Without ${name}, too few working servers would be left for etcd's quorum.`;
  throw refusal('node-quorum', message, 'First recover or remove the servers that are down.');
}

export function removalFindings(name: string, nodes: Node[], contents: NodeContents, keepData: boolean): Finding[] {
  const { budgets, volumes, lostClaims, stranded, unpinned } = contents;
  const node = nodes.find(({ metadata }) => metadata.name === name);
  const others = nodes.filter((each) => each !== node);
  const names = (objects: KubeObject[]): string => listed(objects.map(fullName));
  const takesPods = (each: Node): boolean =>
    isTrue(each, 'Ready') && !each.spec?.unschedulable && !each.spec?.taints?.some(({ effect }) => /^No/.test(effect));
  const staying = [...stranded, ...(keepData ? volumes.flatMap(({ claim }) => claim ?? []) : [])];
  const quorum = node && etcdMembers([node])[0] && quorumWarning(etcdMembers(others).length);
  return [
    isTrue(node, 'Ready') &&
      budgets.length > 0 &&
      fail(
        BUDGET_CHECK,
        `The PodDisruptionBudget ${names(budgets)} allows no pod on ${name} to be evicted now.`,
        `Add replicas on other nodes, or change the budget. With --skip-check ${BUDGET_CHECK} the pods are deleted anyway.`,
      ),
    node &&
      !others.some(takesPods) &&
      warn(
        'node.capacity',
        'Every other node is tainted, cordoned or not Ready, so pods may stay Pending.',
        'Add a worker.',
      ),
    !keepData &&
      lostClaims.length > 0 &&
      warn(
        'node.claims',
        `Nothing recreates these PVCs, so their pods stay Pending until you recreate them: ${names(lostClaims)}.`,
        "Apply their manifests or charts again. `slipway install` does so for monitoring's PVCs.",
      ),
    staying.length > 0 &&
      warn(
        'node.stranded',
        `These PVCs stay pinned to ${name}, so their pods stay Pending: ${names(staying)}.`,
        `Join a new node with the same name and the same labels, or delete the PVCs.`,
      ),
    unpinned.length > 0 &&
      warn(
        'node.host-path',
        `These PVCs use a hostPath, so their files stay on ${name} and do not move with their pods: ${names(unpinned)}.`,
      ),
    !!quorum && warn('node.quorum', quorum),
  ].filter((finding) => !!finding);
}
