import { type Finding, fail, pass, skip, warn } from '../../engine/findings.ts';
import { describeDaemon, howToSelect } from '../../host/facts/daemon.ts';
import type { ContainerRuntime, HostFacts } from '../../host/facts/types.ts';
import type { Settings } from '../../settings/table.ts';
import { bootService } from '../boot-service.ts';
import { type Check, listed, mendable, type Situation } from '../check.ts';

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
    return fail(id, `Slipway does not install k3s inside a ${container.type} container.`, fix);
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
  return fail(id, `Slipway does not run ${type} as root.`, `${asUser}, or set ALLOW_DEV_CLUSTERS_AS_ROOT=true.`);
};

export const role: Check = ({ type, role, facts: { k3sRole } }) => {
  if (type !== 'k3s' || !k3sRole || k3sRole === role) return undefined;
  return fail(
    'host.role',
    `This host is already a k3s ${k3sRole}, so it cannot also be a ${role}.`,
    'Use another host, or remove k3s first with `slipway uninstall --uninstall-cluster`.',
  );
};

/** Only the owner of the LXC container's host can allow nesting. */
export const lxc: Check = ({ facts: { container } }) => {
  const id = 'lxc.nesting';
  if (container?.type !== 'lxc') return undefined;
  if (container.nesting === undefined) return skip(id, 'Only root can test whether this LXC container allows nesting.');
  if (container.nesting) return pass(id, 'This LXC container can create namespaces of its own.');
  return fail(
    id,
    'This LXC container is not allowed to create namespaces, which cannot be changed from inside it.',
    "Ask the hypervisor's owner to allow nesting, then restart the container. On Proxmox: `pct set <id> --features nesting=1,keyctl=1`. On LXD or Incus: security.nesting=true.",
  );
};

export const kernelLog: Check = ({ type, facts }) => {
  if (type !== 'k3s' || !facts.kernel) return undefined;
  if (facts.kernel.hasKmsg) return pass('kernel.kmsg', '/dev/kmsg exists.');
  const message = 'There is no /dev/kmsg, without which the kubelet exits.';
  return mendable('fail', 'kernel.kmsg', message, bootService('slipway-kmsg', facts));
};

const NAMES = { docker: 'Docker', podman: 'Podman' } as const;

/** minikube can also run its nodes in a VM of their own. */
export function usesRuntime(type: string, settings: Settings): boolean {
  return type === 'minikube' ? ['docker', 'podman'].includes(settings.minikubeDriver ?? 'docker') : type !== 'k3s';
}

export const runtime: Check = ({ type, facts, settings }) => {
  const id = 'runtime.state';
  if (!usesRuntime(type, settings)) return undefined;
  if (!facts.runtime) {
    const fix = 'Install Docker: https://docs.docker.com/get-started/get-docker/';
    return fail(id, `${type} needs Docker or Podman, and neither is installed.`, fix);
  }
  const { program, state, problem, version, rootless } = facts.runtime;
  if (state === 'remote') return remoteDaemon(type, facts.runtime);
  if (facts.runtime.isOutside) {
    const message = `This container uses its host's Docker. ${type} would publish its API on that host's loopback, which cannot be reached from here.`;
    return fail(DAEMON_CHECK, message, 'Run Slipway on the host, or give this container a Docker of its own.');
  }
  const name = NAMES[program];
  const user = facts.user.name;
  if (state === 'forbidden') {
    const fix =
      program === 'docker'
        ? `Run \`sudo usermod -aG docker ${user}\`, then log in again.`
        : `Make \`podman info\` work. Its error was: ${problem}`;
    return fail(id, `${name} is installed, but ${user} may not use it.`, fix);
  }
  if (state === 'stopped') {
    return fail(
      id,
      `${name} is installed, but not running.`,
      `${howToStart(program, facts)} Its error was: ${problem}`,
    );
  }
  if (program === 'podman' && type === 'k3d') {
    return warn(id, "k3d's support for Podman is experimental.", 'If it fails, use --cluster-type kind.');
  }
  return pass(id, `${[name, version].join(' ').trim()} is running${rootless ? ', rootless' : ''}.`);
};

export const DAEMON_CHECK = 'runtime.daemon';

export function remoteDaemon(type: string, { program, daemon = {} }: ContainerRuntime): Finding {
  return fail(
    'runtime.daemon',
    `This run would use ${describeDaemon(program, daemon)}, which is another machine. ${type} would publish its API on the loopback of that remote machine, and write its volumes there.`,
    `Run \`${howToSelect(program)}\` to use this machine's daemon, or run Slipway on that machine.`,
  );
}

function howToStart(program: 'docker' | 'podman', { os, wsl, init }: HostFacts): string {
  if (program === 'podman') return os === 'darwin' ? 'Run `podman machine start`.' : 'Make `podman info` work.';
  if (os === 'darwin' || wsl) return 'Start Docker Desktop, or whatever runs Docker here.';
  return init === 'systemd' ? 'Run `sudo systemctl start docker`.' : 'Run `sudo service docker start`.';
}

export const rootless: Check = ({ type, facts: { runtime, cgroupVersion, kernel }, settings }) => {
  const id = 'runtime.rootless';
  if (!usesRuntime(type, settings) || !runtime?.rootless) return undefined;
  const name = `Rootless ${NAMES[runtime.program]}`;
  if ((runtime.cgroupVersion ?? cgroupVersion) === 1) {
    const fix = 'Boot with systemd.unified_cgroup_hierarchy=1.';
    return fail(id, `${name} needs cgroup v2 for ${type}, and this host has v1.`, fix);
  }
  const needed = type === 'kind' ? ['cpu', 'memory', 'pids'] : ['cpu', 'cpuset', 'io', 'memory', 'pids'];
  const delegated = runtime.inVm ? needed : (kernel?.delegated ?? needed);
  const missing = needed.filter((controller) => !delegated.includes(controller));
  if (missing.length === 0) return pass(id, `${name} has cgroup v2.`);
  return fail(
    id,
    `${name} needs the ${listed(missing)} cgroup controllers for ${type}, and they are not delegated to this user.`,
    'As root, put Delegate=yes under [Service] in /etc/systemd/system/user@.service.d/delegate.conf, then reboot.',
  );
};

export function hasNoK3sPolicyPackage({ release }: HostFacts): boolean {
  return ['azurelinux', 'mariner'].includes(release.id);
}

/** Whether k3s's install script will have to fetch container-selinux, on which its own policy depends. */
export function needsContainerPolicy({ type, facts }: Pick<Situation, 'type' | 'facts'>): boolean {
  const { selinux } = facts;
  if (type !== 'k3s' || !selinux || hasNoK3sPolicyPackage(facts)) return false;
  return !selinux.hasK3sPolicy && !selinux.hasContainerPolicy;
}

export const selinux: Check = (situation) => {
  const id = 'host.selinux';
  const { type, facts, probes, settings } = situation;
  if (type !== 'k3s' || !facts.selinux) return undefined;
  const state = `SELinux is ${facts.selinux.mode}`;
  if (hasNoK3sPolicyPackage(facts)) {
    const message = `${state}, and k3s has no policy package for ${facts.release.name}, so it runs without a policy.`;
    return facts.selinux.mode === 'enforcing'
      ? warn(id, message, 'If pods are denied, look at `ausearch -m avc`.')
      : pass(id, message);
  }
  if (facts.selinux.mode === 'enforcing' && /\s/.test(settings.dataDir)) {
    const message = `${state}, and its file-context rules cannot name a path with a space, such as ${settings.dataDir}.`;
    return (situation.present ? warn : fail)(id, message, 'Choose a --data-dir with no space in it.');
  }
  if (facts.selinux.hasK3sPolicy) return pass(id, `${state}, and k3s's policy is installed.`);
  if (!needsContainerPolicy(situation) || probes.containerPolicyAvailable) {
    return pass(id, `${state}. k3s's install script adds its policy.`);
  }
  if (probes.containerPolicyAvailable === undefined) {
    return skip(id, `${state}. Whether container-selinux can be installed is not known; --online checks that.`);
  }
  return fail(
    id,
    `${state}, and the package manager cannot find container-selinux, which k3s's policy needs.`,
    'Enable the repository that has it (AppStream on RHEL), or install it manually. SELinux can remain enabled.',
  );
};
