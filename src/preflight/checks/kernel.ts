import { stat, writeFile } from 'node:fs/promises';
import { minorOf } from '../../download/versions.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { fail, pass, skip, warn } from '../../engine/findings.ts';
import type { Receipt } from '../../engine/receipt.ts';
import { run, shellQuote } from '../../host/exec.ts';
import { sysctlPath } from '../../host/facts/kernel.ts';
import { words } from '../../host/facts/machine.ts';
import type { HostFacts, Kernel, ModuleName } from '../../host/facts/types.ts';
import { placeText, readText, writeAtomically } from '../../host/files.ts';
import type { DistroType } from '../../settings/table/cluster.ts';
import {
  type Check,
  type Fix,
  isFirstServer,
  listed,
  mendable,
  nodesVm,
  type Situation,
  type Undo,
  type Verdict,
} from '../check.ts';

const INSTANCES = 'fs.inotify.max_user_instances';
const WATCHES = 'fs.inotify.max_user_watches';
/** The limits that kind recommends for several nodes on one kernel. */
const AMPLE = { [INSTANCES]: 512, [WATCHES]: 524_288 };
/** The kernel's lowest defaults, which are enough for one node without monitoring. */
const PLAIN = { [INSTANCES]: 128, [WATCHES]: 8_192 };
const WITH_LOG_COLLECTOR = { ...PLAIN, [INSTANCES]: AMPLE[INSTANCES] };

export function lacksModule(name: ModuleName, { kernel }: HostFacts): boolean {
  return kernel?.modules[name] === 'missing';
}

export function packageWithModules({ release, kernel }: HostFacts): string {
  const family = [release.id, ...release.like];
  if (family.includes('ubuntu')) {
    const flavour = kernel?.release.endsWith('-raspi') ? 'raspi' : kernel?.release;
    return `Run \`sudo apt install linux-modules-extra-${flavour}\` and reboot`;
  }
  if (family.includes('rhel') || family.includes('fedora')) {
    return `Run \`sudo dnf install kernel-modules-extra-${kernel?.release}\``;
  }
  return 'Boot a kernel that has it';
}

function moduleVerdict(name: ModuleName, situation: Situation): Verdict {
  const { type, facts } = situation;
  const id = `module.${name}`;
  const state = facts.kernel?.modules[name];
  const fix = facts.container ? `Ask the hypervisor's owner to load ${name}` : packageWithModules(facts);
  const forbiddenBy = state === 'installed' && facts.kernel?.forbiddenBy?.[name];
  if (forbiddenBy)
    return fail(id, `${name} is not loaded, and ${forbiddenBy} forbids loading it.`, 'Remove that rule.');
  if (state === 'unknown' && facts.kernel?.isReplaced && !facts.container) {
    const message = `${name} is not loaded, and /lib/modules has only other kernels than the running one.`;
    return warn(id, message, 'If the kernel was upgraded, reboot.');
  }
  switch (state) {
    case 'loaded':
      return pass(id, `${name} is loaded.`);
    case 'built-in':
      return pass(id, `${name} is built into the kernel.`);
    case 'installed':
      if (facts.container) return warn(id, `${name} is not loaded, and a container cannot load it.`, `${fix}.`);
      if (type === 'k3s') return pass(id, `${name} is installed, and is loaded when k3s starts.`);
      return mendable('warn', id, `${name} is not loaded, and node containers cannot load it.`, loadModule(name));
    case 'missing': {
      const message = `${name} is not loaded, built in or installed.`;
      if (name === 'vxlan' && isFirstServer(situation)) {
        return warn(id, `${message} k3s gets the host-gw backend, so all nodes must share one subnet.`, `${fix}.`);
      }
      return fail(id, message, name === 'wireguard' ? `${fix}, or use --no-wireguard.` : `${fix}.`);
    }
    default:
      return facts.container
        ? warn(id, `${name} does not appear to be loaded, and a container cannot load it.`, `${fix}.`)
        : skip(id, `${name} cannot be looked up: /lib/modules has nothing for the running kernel.`);
  }
}

export const modules: Check = (situation) => {
  const { type, facts, settings } = situation;
  if (!facts.kernel || nodesVm(type, facts)) return undefined;
  const needsNone = /^(none|host-gw)$/.test(situation.usersOptions?.['flannel-backend']?.at(-1) ?? '');
  const backend: ModuleName[] =
    type !== 'k3s' || (needsNone && !settings.wireguard) ? [] : settings.wireguard ? ['wireguard'] : ['vxlan'];
  return (['overlay', 'br_netfilter', ...backend] as const).map((name) => moduleVerdict(name, situation));
};

export const inotify: Check = ({ type, facts, settings, monitoring }) => {
  const id = 'kernel.inotify';
  if (!facts.kernel || nodesVm(type, facts)) return undefined;
  const { sysctls } = facts.kernel;
  const severalNodes = type !== 'k3s' && workersOf(type, settings) > 0;
  const low = Object.entries(severalNodes ? AMPLE : monitoring ? WITH_LOG_COLLECTOR : PLAIN).filter(
    ([key, least]) => (sysctls[key]?.value ?? least) < least,
  );
  if (low.length === 0) return pass(id, 'The inotify limits are high enough.');

  const values = listed(low.map(([key]) => `${key} is ${sysctls[key]?.value}`));
  const message = `${values}, so pods may fail with "too many open files".`;
  if (!facts.container && !low.some(([key]) => sysctls[key]?.locked)) {
    return mendable('warn', id, message, raiseSysctls(Object.fromEntries(low), sysctls));
  }
  const wanted = listed(low.map(([key, least]) => `${key}=${least}`));
  return warn(id, message, `This cannot be changed from here. Ask the owner of the kernel to set ${wanted}.`);
};

function workersOf(type: string, settings: Situation['settings']): number {
  return settings.workers ?? { kind: settings.kindWorkers, k3d: settings.k3dAgents }[type] ?? 0;
}

/** These iptables releases accumulate duplicate rules. */
export function hasFaultyIptables({ kernel }: HostFacts): boolean {
  return /^1\.8\.[0-4]$/.test(kernel?.iptablesVersion ?? '');
}

export const iptables: Check = ({ type, facts }) => {
  if (type !== 'k3s' || !hasFaultyIptables(facts)) return undefined;
  return pass('kernel.iptables', `iptables ${facts.kernel?.iptablesVersion} duplicates rules, so k3s uses its own.`);
};

export const mountTable: Check = ({ type, facts: { kernel } }) => {
  if (type !== 'k3s' || !kernel?.malformedMount) return undefined;
  return fail(
    'kernel.mounts',
    `The line of ${kernel.malformedMount} in /proc/mounts has too many fields, which stops the kubelet.`,
    `Run \`sudo umount ${kernel.malformedMount}\`, or turn off Docker Desktop's WSL integration.`,
  );
};

const USUAL_FILE = '90-slipway.conf';

const readSysctl = async (key: string): Promise<number> => Number(await readText(sysctlPath(key)));

/** At boot, the last file by name takes precedence, so Slipway's file must sort after any file that lowers a limit. */
function sysctlFile(wanted: Record<string, number>, sysctls: Kernel['sysctls']): string {
  const names = Object.entries(wanted).flatMap(([key, least]) => {
    const atBoot = sysctls[key]?.atBoot;
    const lowers = atBoot && atBoot.value < least && atBoot.file > USUAL_FILE;
    return lowers ? atBoot.file.replace(/(\.slipway)?\.conf$/, '.slipway.conf') : [];
  });
  return `/etc/sysctl.d/${names.sort().at(-1) ?? USUAL_FILE}`;
}

export function raiseSysctls(wanted: Record<string, number>, sysctls: Kernel['sysctls']): Fix {
  const file = sysctlFile(wanted, sysctls);
  const lines = Object.entries(wanted).map(([key, value]) => `${key}=${value}`);
  return {
    does: `Set ${listed(lines)}, now and in ${file}`,
    command: `printf '%s\\n' ${lines.join(' ')} >> ${shellQuote(file)} && sysctl -p ${shellQuote(file)}`,
    async apply({ receipt }) {
      for (const [key, value] of Object.entries(wanted)) {
        const old = await readSysctl(key);
        if (old >= value) continue;
        await receipt.record({ kind: 'sysctl', id: key, scope: 'host', details: { old, value } });
        await addLine(file, `${key}=${value}`, receipt);
        await writeFile(sysctlPath(key), `${value}\n`);
      }
    },
  };
}

export const undoSysctl: Undo = {
  kind: 'sysctl',
  title: (keys) => `Restore ${listed(keys)}`,
  async undo({ id: key, details }) {
    // Any other value was set by someone else later, and is kept.
    if ((await readSysctl(key)) === details?.value) await writeFile(sysctlPath(key), `${details.old}\n`);
  },
};

/** Uninstall removes the file and leaves the module loaded, since other software may be using it by then. */
function loadModule(name: string): Fix {
  const file = `/etc/modules-load.d/slipway-${name}.conf`;
  return {
    does: `Load ${name}, now and through ${file}`,
    command: `modprobe ${name} && echo ${name} >> ${file}`,
    async apply({ receipt, signal }) {
      await addLine(file, name, receipt);
      await run(['modprobe', name], { signal });
    },
  };
}

async function addLine(path: string, line: string, receipt: Receipt): Promise<void> {
  await receipt.record({ kind: 'file', id: path, scope: 'host' });
  const lines = new Set([...((await readText(path))?.split('\n') ?? []), line].filter(Boolean));
  await placeText(path, `${[...lines].join('\n')}\n`, 0o644);
}

const CONTROLLERS = ['cpu', 'cpuset', 'memory'];

/** From 1.35 the kubelet refuses cgroup v1, and the `stable` and `latest` channels are at least that version. */
export function refusesCgroupV1(version: string | undefined): boolean {
  return version !== undefined && !(minorOf(version) < 35);
}

/** Returns the cgroup version of the kernel that the nodes run on. */
export function nodeCgroupVersion(type: DistroType, facts: HostFacts): 1 | 2 | undefined {
  return (type === 'k3s' ? undefined : facts.runtime?.cgroupVersion) ?? facts.cgroupVersion;
}

export const cgroupControllers: Check = ({ type, facts }) => {
  const { kernel, container } = facts;
  const id = 'cgroup.controllers';
  if (!kernel || nodesVm(type, facts)) return undefined;
  const isOff = (name: string): boolean => !kernel.controllers.includes(name);
  // Boot options cannot enable pids, which is missing only if the kernel was built without it, so it is reported last.
  const missing = CONTROLLERS.some(isOff) ? CONTROLLERS.filter(isOff) : ['pids'].filter(isOff);
  if (missing.length === 0) return pass(id, `The ${listed(CONTROLLERS)} cgroups are enabled.`);

  const message = `The running kernel has the ${listed(missing)} cgroup disabled.`;
  if (container) return fail(id, message, "Ask the owner of this container's host to delegate it.");
  if (!kernel.bootLine || !missing.includes('memory')) {
    const options = missing.map((name) => `cgroup_enable=${name}`).join(' ');
    return fail(
      id,
      message,
      `Add "${options}" to the kernel's command line, then reboot. If it is still disabled, boot a kernel that has it.`,
    );
  }
  const { path, text } = kernel.bootLine;
  const options = missingBootOptions(text);
  if (options.length === 0) return fail(id, `${message} ${path} enables it from the next boot.`, REBOOT);
  const misplaced = options.some((option) => text.includes(option)) ? ` Only the first line of ${path} is read.` : '';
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
/** The firmware reads only the first line. */
const FIRST_LINE = /^[^\r\n]*/;

const REBOOT = 'Reboot, then run the same command: it continues from there.';

function missingBootOptions(text: string): string[] {
  const options = words(FIRST_LINE.exec(text)?.[0]);
  return MEMORY_OPTIONS.filter((option) => !options.includes(option));
}

function enableMemoryCgroup(path: string, options: string[]): Fix {
  return {
    does: `Add "${options.join(' ')}" to the first line of ${path}, then stop for you to reboot`,
    command: `sed -i '1s/$/ ${options.join(' ')}/' ${path} && reboot`,
    needsReboot: true,
    async apply({ receipt }) {
      const old = (await readText(path)) ?? '';
      const added = missingBootOptions(old);
      if (added.length > 0) {
        await receipt.record({ kind: 'boot-line', id: path, scope: 'host', details: { old, added } });
        await editFirstLine(path, old, (line) => `${line} ${added.join(' ')}`);
      }
      throw new SlipwayError('reboot-needed', `${path} now enables the memory cgroup from the next boot.`, {
        fix: REBOOT,
      });
    },
  };
}

export const undoBootLine: Undo = {
  kind: 'boot-line',
  title: (paths) => `Remove Slipway's options from ${listed(paths)}`,
  async undo({ id: path, details }) {
    const text = await readText(path);
    const added = details?.added as string[];
    // The old text is not restored, because the user may have changed the rest of the line since.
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
