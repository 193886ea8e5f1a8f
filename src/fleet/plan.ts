import { completeSettings } from '../distros/complete.ts';
import { quorumWarning } from '../distros/k3s/join/membership.ts';
import { serverUrl } from '../distros/k3s/join/token.ts';
import { networkInFile } from '../distros/k3s/own-settings.ts';
import { upgradeObstacle } from '../distros/k3s/version-skew.ts';
import { minorOf } from '../download/versions.ts';
import { type Finding, fail, pass, warn } from '../engine/findings.ts';
import { inFamily, listOf } from '../host/facts/families.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { listed, waive } from '../preflight/check.ts';
import { clockGap, SET_EITHER_CLOCK } from '../preflight/checks/online.ts';
import { report as judgeHost } from '../preflight/host.ts';
import { type Overrides, resolveSettings } from '../settings/resolve.ts';
import { DOWNLOAD_SETTINGS } from '../settings/table/download.ts';
import { FLEET_SETTINGS } from '../settings/table/fleet.ts';
import type { Settings } from '../settings/table.ts';
import type { Fleet, FleetHost } from './file.ts';
import type { InspectedHost, MissedHost } from './run.ts';

export interface PlannedHost extends InspectedHost {
  /** The settings as this host will resolve them. */
  settings: Settings;
  name: string;
  isMember: boolean;
  /** The installed version, if the host needs an upgrade. */
  upgradeFrom?: string;
}

export interface FleetPlan {
  hosts: PlannedHost[];
  /** The server that creates the cluster or maintains its settings. All API requests go through this server. */
  primary: PlannedHost;
  /** The k3s version for new nodes. */
  version: string;
}

/** Selects a running member, or else any member, or else the first server in the file. */
export function primaryOf(reached: InspectedHost[]): InspectedHost | undefined {
  const servers = reached.filter(({ host }) => host.role === 'server');
  const members = servers.filter(({ report }) => report.cluster && report.facts.k3sRole === 'server');
  return members.find(({ report }) => report.running) ?? members[0] ?? servers[0];
}

/** This takes linear time in the number of hosts. `asked` is the full version for every node, if the user set one. */
export function planFleet(reached: InspectedHost[], first: InspectedHost, given: Overrides, asked?: string): FleetPlan {
  const ofFirst = { ...clusterOverrides(first.host, given), k3sVersion: given.k3sVersion };
  const inFile = first.report.facts.k3sRole ? {} : networkInFile(ofFirst.distroConfig);
  const own = resolveSettings(ofFirst, { ...first.report.held, ...inFile });
  const { nodeIp } = completeSettings('k3s', own, first.report.facts);
  const facts = first.report.facts.k3sRole ? first.report.facts : asOneHost(first, reached);
  const cluster = completeSettings('k3s', { ...own, nodeIp }, facts);
  const version = asked ?? String(cluster.kubernetesVersion);
  const { podCidr, serviceCidr, wireguard, ingress } = cluster;

  const planHost = (surveyed: InspectedHost): PlannedHost => {
    const { host, report } = surveyed;
    const installed = report.facts.k3sRole && report.held.kubernetesVersion;
    const base =
      surveyed === first
        ? own
        : {
            ...resolveSettings(nodeOverrides(host, given), report.held),
            agent: false,
            server: serverUrl(String(listOf(nodeIp)[0]), first.report.apiPort),
          };
    const decided = { podCidr, serviceCidr, wireguard, ingress, kubernetesVersion: version };
    const settings = completeSettings('k3s', { ...base, ...decided }, report.facts);
    const upgradeFrom = asked && installed && installed !== asked ? installed : undefined;
    return { ...surveyed, settings, name: String(settings.nodeName), isMember: !!report.cluster, upgradeFrom };
  };
  const hosts = reached.map(planHost);
  return { hosts, primary: hosts[reached.indexOf(first)] as PlannedHost, version };
}

/**
 * Combines the networks of all hosts and their oldest cgroup version, so that the chosen ranges and version work on
 * every host.
 */
function asOneHost(first: InspectedHost, reached: InspectedHost[]): HostFacts {
  const all = reached.map(({ report }) => report.facts);
  const networks = all.map(({ network }) => network);
  return {
    ...first.report.facts,
    cgroupVersion: all.some(({ cgroupVersion }) => cgroupVersion === 1) ? 1 : 2,
    network: {
      hasIpv6DefaultRoute: false,
      addresses: [],
      // An address represents its whole subnet, and most hosts share a subnet.
      routes: [
        ...new Set(
          networks.flatMap(({ routes, addresses }) => [
            ...routes.map(({ to }) => to),
            ...addresses.map(({ address, prefix }) => `${address}/${prefix}`),
          ]),
        ),
      ].map((to) => ({ to, interface: 'any' })),
      resolvers: { all: [...new Set(networks.flatMap(({ resolvers }) => Object.values(resolvers).flat()))] },
    },
  };
}

const FOR_EVERY_HOST = [
  ...Object.keys(DOWNLOAD_SETTINGS),
  'dataDir',
  'autoRenew',
  'skipCheck',
  'online',
  'timeout',
  'fresh',
  'unset',
  'bundle',
];
/** A worker does not start with server options, so the fleet-wide k3s configuration is sent only to servers. */
const FOR_SERVERS = ['publicAddress', 'distroConfig'];
/** The version is in this list because the plan decides it. */
const FOR_NO_HOST = [
  ...Object.keys(FLEET_SETTINGS),
  'dryRun',
  'exitCode',
  'quiet',
  'config',
  'logFile',
  'verbose',
  'kubernetesVersion',
  'k3sVersion',
];

/** The settings that concern a host as a node. */
export function nodeOverrides(host: Pick<FleetHost, 'role' | 'given'>, given: Overrides): Overrides {
  const keys = host.role === 'server' ? [...FOR_EVERY_HOST, ...FOR_SERVERS] : FOR_EVERY_HOST;
  return { ...Object.fromEntries(Object.entries(given).filter(([key]) => keys.includes(key))), ...host.given };
}

/** The settings for the server that deploys the agent and monitoring. No other host receives the PipeOps token. */
export function clusterOverrides(host: FleetHost, given: Overrides): Overrides {
  const shared = Object.entries(given).filter(([key]) => !FOR_NO_HOST.includes(key));
  return { ...Object.fromEntries(shared), ...host.given, clusterType: 'k3s' };
}

/** Kubernetes gives each node a /24 of the pod range. */
const NODE_PREFIX = 24;

interface FleetChecks {
  findings: Finding[];
  /** The failures that a host's own Slipway will fix, if it is allowed to. */
  fixable: Set<Finding>;
  /** The titles of those fixes, by host. */
  fixes: Map<string, string[]>;
}

/** This function is pure. It runs each host's own checks, and the checks that compare hosts. */
export function checkFleet(fleet: Fleet, plan: FleetPlan, settings: Settings): FleetChecks {
  const { hosts, primary } = plan;
  const quorum = quorumWarning(fleet.hosts.filter(({ role }) => role === 'server').length);
  const waivable = [...clocks(plan), ...capacity(fleet, primary), ...(quorum ? [warn('fleet.quorum', quorum)] : [])];
  const checks: FleetChecks = {
    findings: [
      ...repeated(hosts, 'name', ({ name }) => name),
      ...repeated(hosts, 'node-ip', (each) => each.settings.nodeIp),
      ...oneCluster(hosts, primary),
      ...hosts.flatMap(versionStep),
      ...waive(waivable, settings),
    ],
    fixable: new Set(),
    fixes: new Map(),
  };
  for (const planned of hosts) addHostChecks(checks, planned, planned === primary);
  return checks;
}

/** A host that is only unreachable is skipped until a later run. Any other error must be fixed by the user first. */
export function missedFindings(missed: MissedHost[], clusterExists: boolean): Finding[] {
  return missed.map(({ host, error }) => {
    const message = [error.message.includes(host.ssh.host) ? '' : `${host.id}:`, error.message, error.evidence ?? '']
      .join(' ')
      .trim();
    if (error.code !== 'ssh-unreachable') return fail(error.code, message, error.fix);
    if (host.role === 'worker' || clusterExists) return warn(error.code, message, error.fix);
    return fail(
      error.code,
      `${message} That host may already have a cluster, so no new cluster is created without it.`,
      error.fix,
    );
  });
}

export function oneCluster(hosts: InspectedHost[], primary: InspectedHost): Finding[] {
  const strangers = hosts.filter(({ report }) => report.cluster && report.cluster !== primary.report.cluster);
  return strangers.map(({ host }) =>
    fail(
      'fleet.cluster',
      `${host.id} belongs to another cluster than ${primary.report.cluster ? `that of ${primary.host.id}` : 'this one'}.`,
      'Remove it from the fleet file, or run `slipway uninstall --uninstall-k3s` on it.',
    ),
  );
}

function addHostChecks(checks: FleetChecks, planned: PlannedHost, isPrimary: boolean): void {
  const { host, report, settings, isMember, name } = planned;
  const { findings, fixes } = judgeHost({
    type: 'k3s',
    role: host.role,
    settings,
    facts: report.facts,
    probes: report.probes,
    present: !!report.facts.k3sRole,
    monitoring: isPrimary && settings.monitoring !== false,
  });
  const troubles = findings.filter(({ level }) => level === 'warn' || level === 'fail');
  if (troubles.length === 0) checks.findings.push(pass('fleet.host', `${host.id} can run the ${host.role} ${name}.`));
  for (const { id, level, message, fix } of troubles) {
    const isFixable = fixes.some((step) => step.id === `fix.${id}`);
    // A problem on a host that has already joined must not prevent other hosts from joining.
    const isExistingProblem = isMember && !isFixable && id !== 'host.role';
    const finding: Finding = { id, level: isExistingProblem ? 'warn' : level, message: `${host.id}: ${message}`, fix };
    checks.findings.push(finding);
    if (isFixable) checks.fixable.add(finding);
  }
  const titles = fixes.map(({ title }) => title);
  checks.fixes.set(host.id, titles);
}

function repeated(hosts: PlannedHost[], key: string, valueOn: (host: PlannedHost) => string | undefined): Finding[] {
  return [...Map.groupBy(hosts, valueOn)]
    .filter(([value, sharing]) => value && sharing.length > 1)
    .map(([value, sharing]) =>
      fail(
        `fleet.${key}`,
        `${listed(sharing.map(({ host }) => host.id))} would have the same ${key}, ${value}.`,
        `Set a different \`${key}\` for each host in the fleet file, and do not list a machine twice.`,
      ),
    );
}

function clocks({ hosts, primary }: FleetPlan): Finding[] {
  return hosts.flatMap(({ host, clockAheadMs }) => {
    const gap = clockGap(clockAheadMs - primary.clockAheadMs);
    if (!gap) return [];
    const message = `The clock of ${host.id} is ${gap.words} that of ${primary.host.id}.`;
    return (gap.isTooWide ? fail : warn)('fleet.clock', message, SET_EITHER_CLOCK);
  });
}

function capacity({ hosts }: Fleet, { settings: { podCidr } }: PlannedHost): Finding[] {
  const room = 2 ** (NODE_PREFIX - Number(inFamily(podCidr, 'IPv4')?.split('/')[1]));
  if (!(hosts.length > room)) return [];
  const message = `The pod range ${podCidr} has room for ${room} nodes, and the fleet has ${hosts.length}.`;
  const prefix = NODE_PREFIX - Math.ceil(Math.log2(hosts.length));
  return [fail('fleet.pod-range', message, `Create the cluster with a \`pod-cidr\` of /${prefix} or wider.`)];
}

function versionStep({ host, upgradeFrom, settings: { kubernetesVersion: to } }: PlannedHost): Finding[] {
  if (!upgradeFrom || !to) return [];
  const obstacle = upgradeObstacle(upgradeFrom, to);
  if (!obstacle) return [];
  if (obstacle === 'downgrade') {
    const fix = `Set \`version\` to ${upgradeFrom} or later.`;
    return [fail('fleet.version', `${host.id} has k3s ${upgradeFrom}, and cannot be downgraded to ${to}.`, fix)];
  }
  const fix = `Apply with \`version: v1.${minorOf(upgradeFrom) + 1}\` first.`;
  return [fail('fleet.version', `${host.id} has k3s ${upgradeFrom}, and ${to} would skip a minor version.`, fix)];
}
