import { stat } from 'node:fs/promises';
import { minorOf } from '../../download/versions.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { fail, pass } from '../../engine/findings.ts';
import { words } from '../../host/facts/machine.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { readText, writeAtomically } from '../../host/files.ts';
import type { DistroType } from '../../settings/table/cluster.ts';
import { type Check, type Fix, isFirstServer, listed, mendable, nodesVm, type Undo } from '../check.ts';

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

const MEMORY_OPTIONS = ['cgroup_memory=1', 'cgroup_enable=memory'];
/** The firmware reads no other. */
const FIRST_LINE = /^[^\r\n]*/;

const REBOOT = 'Reboot, then run the same command: it continues from there.';

function missingBootOptions(text: string): string[] {
  const options = words(FIRST_LINE.exec(text)?.[0]);
  return MEMORY_OPTIONS.filter((option) => !options.includes(option));
}

function enableMemoryCgroup(path: string, options: string[]): Fix {
  return {
    does: `Add "${options.join(' ')}" to line one of ${path}, then stop for you to reboot`,
    command: `sed -i '1s/$/ ${options.join(' ')}/' ${path} && reboot`,
    needsReboot: true,
    async apply({ receipt }) {
      const old = (await readText(path)) ?? '';
      const added = missingBootOptions(old);
      if (added.length > 0) {
        await receipt.record({ kind: 'boot-line', id: path, scope: 'host', details: { old, added } });
        await editFirstLine(path, old, (line) => `${line} ${added.join(' ')}`);
      }
      throw new SlipwayError('reboot-needed', `${path} now turns the memory cgroup on, from the next boot.`, {
        fix: REBOOT,
      });
    },
  };
}

export const undoBootLine: Undo = {
  kind: 'boot-line',
  title: (paths) => `Take Slipway's options out of ${listed(paths)}`,
  async undo({ id: path, details }) {
    const text = await readText(path);
    const added = details?.added as string[];
    // Not the old text, since the rest of the line may have been changed for good reason.
    const without = (line: string): string =>
      line
        .split(' ')
        .filter((option) => !added.includes(option))
        .join(' ');
    if (text !== undefined) await editFirstLine(path, text, without);
  },
};

async function editFirstLine(path: string, text: string, edit: (line: string) => string): Promise<void> {
  await writeAtomically(path, text.replace(FIRST_LINE, edit), { mode: (await stat(path)).mode });
}
