import { fail, pass, skip } from '../../engine/findings.ts';
import { bootService } from '../boot-service.ts';
import { type Check, mendable } from '../check.ts';

const USE_CONTAINERS = 'Use --cluster-type kind, k3d or minikube.';

export const operatingSystem: Check = ({ type, facts }) => {
  const id = 'host.os';
  const { container } = facts;
  if (facts.wsl === 1) {
    return fail(id, 'WSL 1 has no Linux kernel.', 'In Windows, run: wsl --set-version <distribution> 2');
  }
  if (type === 'k3s' && facts.os !== 'linux') return fail(id, 'k3s runs only on Linux.', USE_CONTAINERS);
  if (type === 'k3s' && container && !['lxc', 'systemd-nspawn'].includes(container.type)) {
    const fix = `Run Slipway on the host itself. ${USE_CONTAINERS}`;
    return fail(id, `k3s is not installed inside a ${container.type} container.`, fix);
  }
  return pass(id, `${facts.release.name} on ${facts.arch}.`);
};

export const init: Check = ({ type, facts }) => {
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  if (facts.init !== 'none') return pass('host.init', `${facts.init} is running.`);
  const fix = facts.wsl
    ? 'Put systemd=true under [boot] in /etc/wsl.conf, then run `wsl --shutdown` in Windows.'
    : `Boot the host with one of them. ${USE_CONTAINERS}`;
  return fail('host.init', 'k3s needs systemd or OpenRC, and neither is running.', fix);
};

export const privilege: Check = ({ type, facts, settings }) => {
  const id = 'host.privilege';
  const { name, uid } = facts.user;
  if (type === 'k3s') {
    if (facts.privilege === 'none') {
      return fail(id, `k3s needs root, and ${name} may not use sudo.`, `Run as root. ${USE_CONTAINERS}`);
    }
    return pass(id, facts.privilege === 'root' ? 'Running as root.' : `${name} may use sudo.`);
  }
  if (facts.privilege !== 'root') return pass(id, `${type} runs as ${name}.`);
  if (settings.allowDevClustersAsRoot) return pass(id, `ALLOW_DEV_CLUSTERS_AS_ROOT lets root run ${type}.`);
  const asUser = uid === 0 ? 'Run as an ordinary user who may use Docker' : `Run it as ${name}, without sudo`;
  return fail(id, `${type} is not run as root.`, `${asUser}, or set ALLOW_DEV_CLUSTERS_AS_ROOT=true.`);
};

export const role: Check = ({ type, role, facts: { k3sRole } }) => {
  if (type !== 'k3s' || !k3sRole || k3sRole === role) return undefined;
  return fail(
    'host.role',
    `This host is already a k3s ${k3sRole}, so it cannot also be a ${role}.`,
    'Use another host, or remove k3s first with `slipway uninstall --uninstall-cluster`.',
  );
};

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
