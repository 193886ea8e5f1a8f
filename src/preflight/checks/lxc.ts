import { fail, pass, skip } from '../../engine/findings.ts';
import { type Check, mendable } from '../check.ts';
import { bootService } from '../fixes/boot-service.ts';

/** What only the owner of the container's host can change. */
export const lxc: Check = ({ facts: { container } }) => {
  const id = 'lxc.nesting';
  if (container?.type !== 'lxc') return undefined;
  if (container.nesting === undefined) return skip(id, 'Only root can test whether this LXC container allows nesting.');
  if (container.nesting) return pass(id, 'This LXC container can make namespaces of its own.');
  return fail(
    id,
    'This LXC container may not make namespaces, which cannot be changed from inside it.',
    "Ask the hypervisor's owner to allow nesting, then restart the container. On Proxmox: `pct set <id> --features nesting=1,keyctl=1`. On LXD or Incus: security.nesting=true.",
  );
};

export const kernelLog: Check = ({ type, facts }) => {
  if (type !== 'k3s' || !facts.kernel) return undefined;
  if (facts.kernel.hasKmsg) return pass('kernel.kmsg', '/dev/kmsg is there.');
  const message = 'There is no /dev/kmsg, without which the kubelet exits.';
  return mendable('fail', 'kernel.kmsg', message, bootService('slipway-kmsg', facts));
};
