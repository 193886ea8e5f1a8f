import { minorOf } from '../../download/versions.ts';
import { fail, pass } from '../../engine/findings.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import type { DistroType } from '../../settings/table/cluster.ts';
import { type Check, isFirstServer, listed, mendable, nodesVm } from '../check.ts';
import { enableMemoryCgroup, missingBootOptions, REBOOT } from '../fixes/boot-line.ts';

const CONTROLLERS = ['cpu', 'cpuset', 'memory'];

/** From 1.35 the kubelet refuses cgroup v1, and `stable` and `latest` are past that. */
export function refusesCgroupV1(version: string | undefined): boolean {
  return version !== undefined && !(minorOf(version) < 35);
}

/** Of the kernel under which the nodes run. */
export function nodeCgroupVersion(type: DistroType, facts: HostFacts): 1 | 2 | undefined {
  return (type === 'k3s' ? undefined : facts.runtime?.cgroupVersion) ?? facts.cgroupVersion;
}

export const cgroupControllers: Check = ({ type, facts }) => {
  const { kernel, container } = facts;
  const id = 'cgroup.controllers';
  if (!kernel || nodesVm(type, facts)) return undefined;
  const missing = CONTROLLERS.filter((name) => !kernel.controllers.includes(name));
  if (missing.length === 0) return pass(id, `The ${listed(CONTROLLERS)} cgroups are on.`);

  const message = `The running kernel has the ${listed(missing)} cgroup off.`;
  if (container) return fail(id, message, "Ask the owner of this container's host to delegate it.");
  if (!kernel.bootLine || !missing.includes('memory')) {
    const options = missing.map((name) => `cgroup_enable=${name}`).join(' ');
    return fail(id, message, `Add "${options}" to the kernel's command line, then reboot.`);
  }
  const { path, text } = kernel.bootLine;
  const options = missingBootOptions(text);
  if (options.length === 0) return fail(id, `${message} ${path} turns it on from the next boot.`, REBOOT);
  const misplaced = options.some((option) => text.includes(option)) ? ` Only line one of ${path} counts.` : '';
  return mendable('fail', id, `${message}${misplaced}`, enableMemoryCgroup(path, options));
};

export const cgroupVersion: Check = (situation) => {
  const { type, facts } = situation;
  const { kubernetesVersion } = situation.settings;
  const id = 'cgroup.version';
  const version = nodeCgroupVersion(type, facts);
  if (!version) return undefined;
  if (version === 2) return pass(id, 'cgroup v2.');
  if (!refusesCgroupV1(kubernetesVersion))
    return pass(id, `cgroup v1, on which Kubernetes ${kubernetesVersion} starts.`);
  const ways = [
    'Boot with systemd.unified_cgroup_hierarchy=1 for cgroup v2',
    ...(isFirstServer(situation) ? ['use --kubernetes-version v1.34'] : []),
    ...(type === 'k3s' ? [`pass --skip-check ${id}, which starts the kubelet with fail-cgroupv1=false`] : []),
  ];
  const message = `This host has cgroup v1, which Kubernetes refuses from 1.35, and the version is ${kubernetesVersion}.`;
  return fail(id, message, `${ways.join('; or ')}.`);
};
