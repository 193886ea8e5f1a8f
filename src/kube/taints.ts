import type { V1Taint, V1Toleration } from '@kubernetes/client-node';
import type { Node, Pod } from './resources.ts';

/** Kubernetes, a cloud controller, or a network or storage driver lifts these once a new node can run pods. */
const PASSING =
  /^node\.kubernetes\.io\/(not-ready|network-unavailable)$|^node\.cloudprovider\.kubernetes\.io\/uninitialized$|\/agent-not-ready$/;

/** The key of a taint that keeps this pod off the node, if all that do so will pass by themselves. */
export function passingTaint(node: Node, pod: Pod): string | undefined {
  const blocking = (node.spec?.taints ?? []).filter(
    (taint) => taint.effect !== 'PreferNoSchedule' && !pod.spec?.tolerations?.some((each) => tolerates(each, taint)),
  );
  return blocking.every(({ key }) => PASSING.test(key)) ? blocking[0]?.key : undefined;
}

function tolerates({ key, operator, value = '', effect }: V1Toleration, taint: V1Taint): boolean {
  if ((effect && effect !== taint.effect) || (key && key !== taint.key)) return false;
  return operator === 'Exists' || value === (taint.value ?? '');
}
