import { fail, warn } from '../../engine/findings.ts';
import { type Check, listed, nodesVm } from '../check.ts';
import { packageWithModules } from './kernel.ts';

export const podNetwork: Check = ({ type, facts, present }) => {
  const id = 'kernel.netfilter';
  const missing = facts.kernel?.missingForPods ?? [];
  if (missing.length === 0 || nodesVm(type, facts)) return undefined;
  const message = `The kernel does not have ${listed(missing)}, which the pod network and Services use.`;
  // Only host ports need xt_multiport, but k3s's ServiceLB uses host ports.
  const isSure = !present && (type === 'k3s' || missing.some((name) => name !== 'xt_multiport'));
  return (isSure ? fail : warn)(id, message, `${packageWithModules(facts)}.`);
};

export const forwarding: Check = ({ type, facts }) => {
  const file = facts.kernel?.forwardingOffIn;
  if (type !== 'k3s' || !file) return undefined;
  return warn(
    'kernel.forwarding',
    `${file} turns IP forwarding off. k3s turns it on as it starts, but pods lose their network whenever that file is applied again.`,
    'Set IP forwarding to 1 in that file.',
  );
};
