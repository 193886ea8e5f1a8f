import { fail, pass, warn } from '../../engine/findings.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import type { Settings } from '../../settings/table.ts';
import { type Check, listed } from '../check.ts';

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
  const name = NAMES[program];
  const user = facts.user.name;
  if (state === 'forbidden') {
    const fix =
      program === 'docker'
        ? `Run \`sudo usermod -aG docker ${user}\`, then log in again.`
        : `Make \`podman info\` work. It said: ${problem}`;
    return fail(id, `${name} is installed, but ${user} may not use it.`, fix);
  }
  if (state === 'stopped') {
    return fail(id, `${name} is installed, but not running.`, `${howToStart(program, facts)} It said: ${problem}`);
  }
  if (program === 'podman' && type === 'k3d') {
    return warn(id, "k3d's support for Podman is experimental.", 'If it fails, use --cluster-type kind.');
  }
  return pass(id, `${[name, version].join(' ').trim()} is running${rootless ? ', rootless' : ''}.`);
};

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
    `${name} needs the ${listed(missing)} cgroup controllers for ${type}, and this user is not given them.`,
    'As root, put Delegate=yes under [Service] in /etc/systemd/system/user@.service.d/delegate.conf, then reboot.',
  );
};
