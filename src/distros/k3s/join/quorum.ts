import type { Node } from '../../../kube/resources.ts';

export function etcdMembers(nodes: Node[]): Node[] {
  return nodes.filter(({ metadata }) => metadata.labels?.['node-role.kubernetes.io/etcd'] === 'true');
}

export function quorumOf(servers: number): number {
  return Math.floor(servers / 2) + 1;
}

export function quorumWarning(servers: number): string | undefined {
  if (servers % 2 === 1) return undefined;
  const outcome = servers === 2 ? 'stops if either fails' : `survives no more failures than with ${servers - 1}`;
  return `With ${servers} servers the cluster needs ${quorumOf(servers)} of them, so it ${outcome}. Use an odd number.`;
}
