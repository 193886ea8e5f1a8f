import { type Finding, fail, isWaived, skip } from '../engine/findings.ts';
import { type Step } from '../engine/plan.ts';
import { type Check, fixStep, judge, type Situation, type Subject, type Verdict } from './check.ts';
import { exposure, nodeAddress, nodeName, publicAddress, clusterPorts, ingressPorts, defaultRoute, nameServers, ranges } from './checks/network.ts';
import { cgroupControllers, cgroupVersion, inotify, iptables, modules, mountTable } from './checks/kernel.ts';
import { firewall } from './checks/firewall.ts';
import { agentLink, clock, downloads, proxy, probe } from './checks/online.ts';
import { init, kernelLog, lxc, operatingSystem, privilege, role, rootless, runtime, selinux } from './checks/platform.ts';
import { cpus, diskSpace, fileSystem, memory, volumeSpace } from './checks/resources.ts';
import { type HostFacts } from '../host/facts/types.ts';
import { type DistroType } from '../settings/table/cluster.ts';
import { type Settings } from '../settings/table.ts';
import { join } from 'node:path';
import { DATA_ENTRIES } from '../distros/k3s/layout.ts';
import { holdsFiles, readMark } from '../distros/k3s/ownership.ts';
import { pathsIn } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';

const CHECKS: Check[] = [
  operatingSystem,
  init,
  privilege,
  role,
  cpus,
  memory,
  runtime,
  rootless,
  diskSpace,
  volumeSpace,
  fileSystem,
  cgroupControllers,
  cgroupVersion,
  lxc,
  kernelLog,
  modules,
  inotify,
  iptables,
  mountTable,
  selinux,
  nodeName,
  nodeAddress,
  publicAddress,
  defaultRoute,
  ranges,
  nameServers,
  clusterPorts,
  ingressPorts,
  firewall,
  exposure,
  proxy,
  clock,
  downloads,
  agentLink,
];

export interface HostReport {
  findings: Finding[];
  /** `fix.<id>` mends the finding of that id. */
  fixes: Step[];
}

/** Changes nothing, and contacts nothing unless `settings.online` is set. */
export async function checkHost(subject: Subject, signal: AbortSignal): Promise<HostReport> {
  const [probes, occupied] = await Promise.all([probe(subject, signal), checkOccupied(subject)]);
  const { findings, fixes } = report({ ...subject, probes });
  return { findings: [...findings, ...occupied], fixes };
}

export function report(situation: Situation): HostReport {
  const verdicts = judge(CHECKS, situation);
  const asRoot = situation.facts.privilege === 'root';
  const toFinding = ({ remedy, ...finding }: Verdict): Finding =>
    remedy ? { ...finding, fix: asRoot ? `${remedy.does}.` : `As root, run: ${remedy.command}` } : finding;
  // A fix that ends in a reboot stops the run, so it goes after the others.
  const inOrder = verdicts.toSorted((a, b) => Number(!!a.remedy?.needsReboot) - Number(!!b.remedy?.needsReboot));
  return {
    findings: verdicts.map(toFinding),
    fixes: inOrder.flatMap(({ id, remedy }) => (remedy && asRoot ? [fixStep(id, remedy)] : [])),
  };
}

/** The checks that rule a distribution out, since no fix or setting of Slipway's gets round them. */
const NEEDS: Check[] = [operatingSystem, init, privilege, runtime, rootless, cpus, memory, diskSpace];

/** A sentence for each thing that this host lacks for a distribution. */
export function unmetNeeds(type: DistroType, facts: HostFacts, settings: Settings): string[] {
  const present = type === 'k3s' && facts.k3sRole !== undefined;
  return judge(NEEDS, { type, facts, settings, role: 'server', present, monitoring: false, probes: {} })
    .filter(({ level }) => level === 'fail')
    .map(({ message }) => message);
}

/** What k3s's manual has people put in its data directory before it is installed. */
const PREPARED = ['agent/images', 'agent/etc', 'server/manifests'];

/** k3s takes these directories over, so they must hold nothing of anyone else's. */
export async function checkOccupied(subject: Subject): Promise<Finding[]> {
  const { type, present, settings } = subject;
  const id = 'host.leftovers';
  if (type !== 'k3s' || present) return [];
  // A user who may not look is only checking: an install checks again as root.
  const found = await findOccupied(subject).catch((error): string[] => {
    if (isRoot()) throw error;
    return [];
  });
  if (found.length === 0) return [];
  if (isWaived(id, settings)) return [skip(id, 'Waived by --skip-check.')];
  const message = `There are files in ${found.join(' and ')}, which k3s would take over.`;
  return [fail(id, message, 'Remove the Kubernetes that left them, move them away, or choose an empty --data-dir.')];
}

async function findOccupied(subject: Subject): Promise<string[]> {
  const inData = (name: string): string => join(subject.settings.dataDir, name);
  const mark = await readMark(subject);
  if (mark === 'removing') return [];
  // A killed install may have filled the data directory, but has started no kubelet.
  const directories = ['/var/lib/kubelet', ...(mark === 'configured' ? [] : DATA_ENTRIES.map(inData))];
  const found = new Set<string>();
  for (const directory of directories) {
    const allowed = [join(directory, 'lost+found'), ...PREPARED.map(inData)];
    for (const path of await pathsIn(directory))
      if (!allowed.includes(path) && (await holdsFiles(path))) found.add(directory);
  }
  return [...found];
}
