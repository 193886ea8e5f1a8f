import { completeSettings } from '../distros/complete.ts';
import { serverUrl } from '../distros/k3s/join/token.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { type Overrides, resolveSettings } from '../settings/resolve.ts';
import { DOWNLOAD_SETTINGS } from '../settings/table/download.ts';
import { FLEET_SETTINGS } from '../settings/table/fleet.ts';
import type { Settings } from '../settings/table.ts';
import type { FleetHost } from './file.ts';
import type { InspectedHost } from './run.ts';

export interface PlannedHost extends InspectedHost {
  /** As that host will resolve them. */
  settings: Settings;
  name: string;
  isMember: boolean;
  /** The version that it is to be upgraded from. */
  upgradeFrom?: string;
}

export interface FleetPlan {
  hosts: PlannedHost[];
  /** The server that makes the cluster or keeps its settings, and through which the cluster is asked. */
  primary: PlannedHost;
  /** What a new node gets. */
  version: string;
}

/** A running member, else any member, else the first in the file. */
export function primaryOf(reached: InspectedHost[]): InspectedHost | undefined {
  const servers = reached.filter(({ host }) => host.role === 'server');
  const members = servers.filter(({ report }) => report.cluster && report.facts.k3sRole === 'server');
  return members.find(({ report }) => report.running) ?? members[0] ?? servers[0];
}

/** Pure, and linear in the number of hosts. `asked` is the full version that every node is to have, if one is named. */
export function planFleet(reached: InspectedHost[], first: InspectedHost, given: Overrides, asked?: string): FleetPlan {
  const own = resolveSettings({ ...clusterGiven(first.host, given), k3sVersion: given.k3sVersion }, first.report.held);
  const facts = first.report.facts.k3sRole ? first.report.facts : asOneHost(first, reached);
  const cluster = completeSettings('k3s', own, facts);
  const version = asked ?? String(cluster.kubernetesVersion);
  const { podCidr, serviceCidr, wireguard, ingress } = cluster;
  const { nodeIp } = completeSettings('k3s', own, first.report.facts);

  const planHost = (surveyed: InspectedHost): PlannedHost => {
    const { host, report } = surveyed;
    const installed = report.facts.k3sRole && report.held.kubernetesVersion;
    const base =
      surveyed === first
        ? own
        : { ...resolveSettings(nodeGiven(host, given), report.held), agent: false, server: serverUrl(String(nodeIp)) };
    const decided = { podCidr, serviceCidr, wireguard, ingress, kubernetesVersion: version };
    const settings = completeSettings('k3s', { ...base, ...decided }, report.facts);
    const upgradeFrom = asked && installed && installed !== asked ? installed : undefined;
    return { ...surveyed, settings, name: String(settings.nodeName), isMember: !!report.cluster, upgradeFrom };
  };
  const hosts = reached.map(planHost);
  return { hosts, primary: hosts[reached.indexOf(first)] as PlannedHost, version };
}

/** One host with the networks of all and the oldest cgroups, so that the ranges and the version suit every one. */
function asOneHost(first: InspectedHost, reached: InspectedHost[]): HostFacts {
  const all = reached.map(({ report }) => report.facts);
  const networks = all.map(({ network }) => network);
  return {
    ...first.report.facts,
    cgroupVersion: all.some(({ cgroupVersion }) => cgroupVersion === 1) ? 1 : 2,
    network: {
      hasIpv6DefaultRoute: false,
      addresses: [],
      // An address stands for its whole network, and most hosts share theirs.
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
  'skipCheck',
  'online',
  'timeout',
  'fresh',
  'unset',
  'bundle',
];
/** A worker refuses to start with a server's options, so the fleet's own k3s configuration is not for it. */
const FOR_SERVERS = ['publicAddress', 'distroConfig'];
/** The version is the plan's to give. */
const FOR_NO_HOST = [
  ...Object.keys(FLEET_SETTINGS),
  'dryRun',
  'config',
  'logFile',
  'verbose',
  'kubernetesVersion',
  'k3sVersion',
];

/** The settings that concern a host as a node. */
export function nodeGiven(host: Pick<FleetHost, 'role' | 'given'>, given: Overrides): Overrides {
  const keys = host.role === 'server' ? [...FOR_EVERY_HOST, ...FOR_SERVERS] : FOR_EVERY_HOST;
  return { ...Object.fromEntries(Object.entries(given).filter(([key]) => keys.includes(key))), ...host.given };
}

/** All that the server needs which deploys the agent and monitoring. No other host is sent the PipeOps token. */
export function clusterGiven(host: FleetHost, given: Overrides): Overrides {
  const shared = Object.entries(given).filter(([key]) => !FOR_NO_HOST.includes(key));
  return { ...Object.fromEntries(shared), ...host.given, clusterType: 'k3s' };
}
