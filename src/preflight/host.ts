import { join } from 'node:path';
import { filesNamedIn } from '../distros/k3s/in-force.ts';
import { DATA_ENTRIES } from '../distros/k3s/layout.ts';
import { readMark } from '../distros/k3s/ownership.ts';
import { type Finding, fail, isWaived, skip } from '../engine/findings.ts';
import type { Step } from '../engine/plan.ts';
import { isWithin } from '../host/facts/disks.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { holdsFiles, pathsIn } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { type Check, judge, runsEtcd, type Situation, type Subject, type Verdict } from './check.ts';
import * as directories from './checks/directories.ts';
import * as families from './checks/families.ts';
import { firewall } from './checks/firewall.ts';
import * as guards from './checks/guards.ts';
import * as kernel from './checks/kernel.ts';
import * as names from './checks/names.ts';
import * as netfilter from './checks/netfilter.ts';
import * as network from './checks/network.ts';
import * as online from './checks/online.ts';
import * as platform from './checks/platform.ts';
import * as resources from './checks/resources.ts';
import { withUsersOptions } from './configured.ts';

const CHECKS: Check[] = [
  platform.operatingSystem,
  platform.init,
  platform.privilege,
  platform.role,
  resources.cpus,
  resources.memory,
  platform.runtime,
  platform.rootless,
  resources.diskSpace,
  resources.volumeSpace,
  resources.inodes,
  resources.fileSystem,
  directories.mountOptions,
  directories.permissions,
  directories.syncLatency,
  kernel.cgroupControllers,
  kernel.cgroupVersion,
  platform.lxc,
  platform.kernelLog,
  kernel.modules,
  netfilter.podNetwork,
  netfilter.forwarding,
  kernel.inotify,
  kernel.iptables,
  kernel.mountTable,
  platform.selinux,
  guards.fapolicyd,
  guards.securityAgents,
  guards.cloudSetup,
  names.nodeNameLength,
  names.nodeLabels,
  network.nodeName,
  network.nodeAddress,
  network.publicAddress,
  network.externalAddress,
  families.ipFamilies,
  families.routerAdvertisements,
  families.hasDefaultRoute,
  network.ranges,
  network.nameServers,
  names.localhost,
  names.searchDomains,
  network.clusterPorts,
  network.ingressPorts,
  firewall,
  network.exposure,
  online.proxy,
  online.clock,
  online.downloads,
  online.agentConnectivity,
];

interface HostReport {
  findings: Finding[];
  /** The step `fix.<id>` fixes the finding with that ID. */
  fixes: Step[];
}

/** Changes nothing, and contacts nothing unless `settings.online` is set. */
export async function checkHost(given: Subject, signal: AbortSignal): Promise<HostReport> {
  const subject = withUsersOptions(given);
  const getsEtcd = subject.type === 'k3s' && subject.facts.os === 'linux' && !subject.present && runsEtcd(subject);
  const [probes, occupied, syncMs] = await Promise.all([
    online.probe(subject, signal),
    checkOccupied(subject),
    getsEtcd ? directories.measureSync(join(subject.settings.dataDir, 'server/db')) : undefined,
  ]);
  const { findings, fixes } = report({ ...subject, probes: { ...probes, syncMs } });
  return { findings: [...findings, ...occupied], fixes };
}

export function report(situation: Situation): HostReport {
  const verdicts = judge(CHECKS, situation);
  const asRoot = situation.facts.privilege === 'root';
  const toFinding = ({ remedy, ...finding }: Verdict): Finding =>
    remedy ? { ...finding, fix: asRoot ? `${remedy.does}.` : `As root, run: ${remedy.command}` } : finding;
  // A fix that needs a reboot stops the run, so it runs after the other fixes.
  const inOrder = verdicts.toSorted((a, b) => Number(!!a.remedy?.needsReboot) - Number(!!b.remedy?.needsReboot));
  return {
    findings: verdicts.map(toFinding),
    fixes: inOrder.flatMap(({ id, remedy }) =>
      remedy && asRoot ? { id: `fix.${id}`, title: remedy.does, apply: remedy.apply } : [],
    ),
  };
}

/** If one of these checks fails, the distribution cannot run, and no fix or setting of Slipway can change that. */
const NEEDS: Check[] = [
  platform.operatingSystem,
  platform.init,
  platform.privilege,
  platform.runtime,
  platform.rootless,
  resources.cpus,
  resources.memory,
  resources.diskSpace,
];

/** Returns a sentence for each requirement of a distribution that this host does not meet. */
export function unmetNeeds(type: DistroType, facts: HostFacts, settings: Settings): string[] {
  const present = type === 'k3s' && facts.k3sRole !== undefined;
  return judge(NEEDS, { type, facts, settings, role: 'server', present, monitoring: false, probes: {} })
    .filter(({ level }) => level === 'fail')
    .map(({ message }) => message);
}

/** k3s's documentation tells users to put files in these parts of the data directory before the install. */
const PREPARED = ['agent/images', 'agent/etc', 'server/manifests'];

/**
 * `storage` is excluded: an uninstall may have left the user's volumes there, and Slipway's k3s stores volumes
 * elsewhere.
 */
const TAKEN_OVER = DATA_ENTRIES.filter((name) => name !== 'storage');

/** k3s takes over these directories, so they must not contain other software's files. */
async function checkOccupied(subject: Subject): Promise<Finding[]> {
  const { type, present, settings } = subject;
  const id = 'host.leftovers';
  if (type !== 'k3s' || present) return [];
  // A user who cannot read them is only running a check. An install checks again as root.
  const found = await findOccupied(subject).catch((error): string[] => {
    if (isRoot()) throw error;
    return [];
  });
  if (found.length === 0) return [];
  if (isWaived(id, settings)) return [skip(id, 'Skipped with --skip-check.')];
  const message = `There are files in ${found.join(' and ')}, which k3s would take over.`;
  return [
    fail(
      id,
      message,
      'Remove the Kubernetes installation that left them, move the files elsewhere, or choose an empty --data-dir.',
    ),
  ];
}

async function findOccupied(subject: Subject): Promise<string[]> {
  const inData = (name: string): string => join(subject.settings.dataDir, name);
  const mark = await readMark(subject);
  if (mark === 'removing') return [];
  // A killed install may have filled the data directory, but has started no kubelet.
  const directories = ['/var/lib/kubelet', ...(mark === 'configured' ? [] : TAKEN_OVER.map(inData))];
  // k3s's hardening guide also tells users to put the files that their arguments refer to in the data directory.
  const named = filesNamedIn(Object.entries(subject.usersOptions ?? {}));
  const found = new Set<string>();
  for (const directory of directories) {
    const allowed = [join(directory, 'lost+found'), ...PREPARED.map(inData)];
    for (const path of await pathsIn(directory))
      if (!allowed.includes(path) && !named.some((file) => isWithin(file.path, path)) && (await holdsFiles(path)))
        found.add(directory);
  }
  return [...found];
}
