import type { Finding } from '../engine/findings.ts';
import type { Step } from '../engine/plan.ts';
import { type Check, fixStep, judge, type Situation, type Subject, type Verdict } from './check.ts';
import { exposure, nodeAddress, nodeName, publicAddress } from './checks/address.ts';
import { cgroupControllers, cgroupVersion } from './checks/cgroups.ts';
import { firewall } from './checks/firewall.ts';
import { inotify, iptables, modules, mountTable } from './checks/kernel.ts';
import { agentLink, clock, downloads, proxy } from './checks/online.ts';
import { init, kernelLog, lxc, operatingSystem, privilege, role } from './checks/platform.ts';
import { clusterPorts, ingressPorts } from './checks/ports.ts';
import { cpus, diskSpace, fileSystem, memory, volumeSpace } from './checks/resources.ts';
import { defaultRoute, nameServers, ranges } from './checks/routing.ts';
import { rootless, runtime } from './checks/runtime.ts';
import { selinux } from './checks/selinux.ts';
import { checkOccupied } from './occupied.ts';
import { probe } from './probes.ts';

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
