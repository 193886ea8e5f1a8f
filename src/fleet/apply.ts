import { etcdMembers } from '../distros/k3s/join/membership.ts';
import { pollUntil, withTimeout } from '../engine/async.ts';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import type { Activity, Step } from '../engine/plan.ts';
import { nodeState } from '../kube/blockers.ts';
import { CORDONED } from '../kube/node-control.ts';
import { isTrue, type Node } from '../kube/objects.ts';
import type { FleetHost } from './file.ts';
import {
  type FleetApplyContext,
  joinStep,
  primaryStep,
  revokeTokens,
  startStep,
  uploadArtifacts,
} from './host-steps.ts';
import { labelAndRecord } from './labels-and-taints.ts';
import { type FleetPlan, nodeOverrides, type PlannedHost } from './plan.ts';
import { prune } from './prune.ts';

const BACK_WITHIN_MS = 300_000;

/** Applies the plan to the hosts. Failures are recorded in the run. */
export async function applyFleet(shared: FleetApplyContext): Promise<void> {
  const { run, plan, control } = shared;
  const { signal, warn } = run.caller;
  const goesFirst = othersWaitForInstall(shared);
  // A dry run cannot plan the rest of an install on a cluster that it has not started.
  const isSplit = goesFirst && workloadsWaitForNodes(plan) && !run.settings.dryRun;
  const onPrimary = (step: Step): Promise<boolean> => run.attempt(plan.primary.host.id, step);
  const missed = shared.missed.find(({ host }) => host.role === 'server')?.host.id;
  const others = plan.hosts.filter((planned) => planned !== plan.primary);
  const servers = others.filter(({ host }) => host.role === 'server');
  const join = (planned: PlannedHost): Promise<boolean> => run.attempt(planned.host.id, joinStep(shared, planned));
  const { isMember, report } = plan.primary;
  if (goesFirst && isMember && report.running && (report.held.server || report.held.clusterInit)) {
    const away = missed ?? (await applyServers(servers.filter(isStopped), false, join));
    if (away)
      return warn(
        'fleet.server-away',
        `Nothing more is changed until ${away} is available again, because a new address restarts the other servers.`,
      );
  }
  if (goesFirst && !(await onPrimary(isSplit ? startStep(shared) : primaryStep(shared)))) return;
  const hasApi = !run.settings.dryRun || plan.primary.report.running;
  try {
    if (hasApi) shared.nodes = await control.nodes(signal);
    if (!(await upgradeFleet(shared))) return;

    const failed = await applyServers(servers, !!missed, join);
    const workers = others.filter(({ host }) => host.role === 'worker');
    await Promise.all(workers.map(join));
    const marked = hasApi ? await labelAndRecord(shared) : undefined;
    if (marked && !marked.lacksNodes) await prune(shared, marked.record);
    const away = failed ?? missed;
    if (away)
      warn(
        'fleet.server-away',
        `The running servers, the agent and monitoring are not changed further until ${away} is available again.`,
      );
    else if (marked?.lacksNodes)
      warn('fleet.taints', 'The agent, monitoring, new taints and pruning are postponed until a host can run pods.');
    else if (isSplit || !goesFirst) await onPrimary(primaryStep(shared, { isStarted: isSplit }));
  } finally {
    if (!run.settings.dryRun) {
      await revokeTokens(shared).catch((error) =>
        warn('fleet.join-token', `The join token was not revoked, and will expire: ${messageOf(error)}`),
      );
    }
  }
}

const isStopped = ({ isMember, report }: PlannedHost): boolean => isMember && !report.running;

/**
 * Applies to one server at a time, because etcd adds members one at a time. A changed setting restarts a server, so
 * stopped members go first, and no running member is changed while another is down. Returns the member that failed, if
 * any.
 */
export async function applyServers(
  servers: PlannedHost[],
  oneIsMissed: boolean,
  attempt: (server: PlannedHost) => Promise<boolean>,
): Promise<string | undefined> {
  const rest = servers.filter((server) => !isStopped(server) && !(server.isMember && oneIsMissed));
  for (const server of [...servers.filter(isStopped), ...rest]) {
    if (!(await attempt(server)) && server.isMember) return server.host.id;
  }
  return undefined;
}

/**
 * Whether the install on the first server must run first. Otherwise it runs last, so that an agent that is stuck on a
 * dead node does not block the replacement of that node.
 */
function othersWaitForInstall({ run: { fleet, caller }, plan }: FleetApplyContext): boolean {
  const { host, isMember, report } = plan.primary;
  const { server, clusterInit, publicAddress, nodeExternalIp } = report.held;
  const isMoved = (host.given.nodeExternalIp ?? nodeExternalIp) !== nodeExternalIp;
  const needsEtcd = fleet.hosts[1]?.role === 'server' && !server && !clusterInit;
  return (
    !isMember ||
    !report.running ||
    needsEtcd ||
    isMoved ||
    (caller.overrides.publicAddress ?? publicAddress) !== publicAddress
  );
}

/** A local volume binds its pod to the first node that runs it, so that must be a node on which the pod can stay. */
export function workloadsWaitForNodes({ hosts, primary: { host, report, settings } }: FleetPlan): boolean {
  const hasLabels = ({ labels }: FleetHost): boolean => Object.keys(labels).length > 0;
  const maySelectNodes = settings.componentValues.length > 0 && hosts.some((each) => hasLabels(each.host));
  return host.taints.length > 0 || !!report.taints?.length || hasLabels(host) || maySelectNodes;
}

/**
 * Upgrades servers one by one, then workers in batches. It stops and returns false at the first node that does not
 * become Ready.
 */
async function upgradeFleet(shared: FleetApplyContext): Promise<boolean> {
  const { run, plan, nodes, missed } = shared;
  // If a node is still cordoned by Slipway, an earlier run stopped at that node.
  const due = plan.hosts.filter(
    ({ upgradeFrom, name }) => upgradeFrom || nodes.get(name)?.metadata.annotations?.[CORDONED],
  );
  const missedServer = missed.find(({ host }) => host.role === 'server');
  if (missedServer && due.some(({ upgradeFrom }) => upgradeFrom)) {
    run.caller.warn(
      'fleet.server-away',
      `Nothing is upgraded or added while the server ${missedServer.host.id} cannot be reached.`,
    );
    return false;
  }
  const workers = due.filter(({ host }) => host.role === 'worker');
  const size =
    run.settings.upgradeBatch ??
    Math.max(1, Math.floor(plan.hosts.filter(({ host }) => host.role === 'worker').length / 4));
  const batches = [
    ...due.filter(({ host }) => host.role === 'server').map((server) => [server]),
    ...Map.groupBy(workers, (_, index) => Math.floor(index / size)).values(),
  ];
  for (const batch of batches) {
    const cameBack = await Promise.all(
      batch.map((planned) => run.attempt(planned.host.id, upgradeStep(shared, planned))),
    );
    if (cameBack.includes(false)) return false;
  }
  return true;
}

function upgradeStep(shared: FleetApplyContext, planned: PlannedHost): Step {
  const { run, plan, control } = shared;
  const { host, name, upgradeFrom, report } = planned;
  // An earlier run may have stopped with the new binary in place and the old one running.
  const version = upgradeFrom ? plan.version : String(report.held.kubernetesVersion);
  const what = upgradeFrom ? `drain, and upgrade k3s from ${upgradeFrom} to ${version}` : 'uncordon the node';
  return {
    id: `upgrade.${host.id}`,
    title: `${host.id}: ${what}`,
    async inspect() {
      run.plan(host.id, [`${what.charAt(0).toUpperCase()}${what.slice(1)}`]);
      return 'needed';
    },
    async apply(context) {
      const { signal } = context;
      // Work that can fail without harm is done before the node is drained.
      await uploadArtifacts(shared, planned, !!upgradeFrom, context);
      const nodes = await control.nodes(signal);
      const node = nodes.get(name);
      if (upgradeFrom && host.role === 'server') requireOtherServers(name, [...nodes.values()]);
      if (upgradeFrom && node && nodes.size > 1 && isTrue(node, 'Ready')) {
        await control.drain(node, context, run.caller.overrides.timeout);
      }
      const given = {
        ...nodeOverrides(host, run.caller.overrides),
        kubernetesVersion: version,
        k3sOnly: true,
        yes: true,
      };
      await planned.remote.call(['upgrade'], { ...given, clusterType: 'k3s' }, context);
      await waitUntilBack(shared, name, version, context);
      await control.uncordon(name, signal);
    },
  };
}

function requireOtherServers(name: string, nodes: Node[]): void {
  const down = etcdMembers(nodes).find((node) => node.metadata.name !== name && !isTrue(node, 'Ready'));
  if (!down) return;
  const message = `The server ${down.metadata.name} is not Ready, so ${name} is not restarted.`;
  const fix = 'Recover that server, or remove it from the fleet file and apply with --prune and the old version.';
  throw new SlipwayError('fleet-quorum', message, { fix });
}

/** Waits until the cluster, and not only the host, reports the node as Ready at this version. */
async function waitUntilBack(
  { run, control }: FleetApplyContext,
  name: string,
  version: string,
  activity: Activity,
): Promise<void> {
  const patience = withTimeout(run.caller.overrides.timeout ?? BACK_WITHIN_MS, activity.signal);
  const release = (full = ''): string => full.replace(/\+.*/, '');
  let last: Node | undefined;
  const isBack = async (): Promise<boolean> => {
    const node = (await control.nodes(patience, name).catch(() => undefined))?.get(name);
    last = node ?? last;
    return isTrue(node, 'Ready') && release(node?.status?.nodeInfo?.kubeletVersion) === release(version);
  };
  activity.progress('Waiting until the node is Ready again');
  await pollUntil(isBack, patience, 1_000).catch(() => {
    throw new SlipwayError('fleet-node-lost', `${name} did not become Ready again, so the upgrade stopped there.`, {
      evidence: nodeState(last),
      fix: 'See `slipway status` on that host. The node stays cordoned until it is Ready again.',
    });
  });
}
