import { join } from 'node:path';
import { quorumWithout } from '../distros/k3s/join/membership.ts';
import { ETCD_DIRECTORY, STOP_ONCE_REMOVED } from '../distros/k3s/leave.ts';
import type { Caller } from '../engine/caller.ts';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import { isWaived } from '../engine/findings.ts';
import type { Activity, Step } from '../engine/plan.ts';
import { isTrue, type Node } from '../kube/objects.ts';
import { listed } from '../preflight/check.ts';
import { resolveSettings } from '../settings/resolve.ts';
import type { FleetRecord, RecordedHost } from './control.ts';
import { hostId } from './file.ts';
import type { FleetApplyContext } from './host-steps.ts';
import type { RemoteSlipway } from './remote.ts';
import type { MissedHost } from './run.ts';

const PRUNE_CHECK = 'fleet.prune-host';

export async function prune(shared: FleetApplyContext, record: FleetRecord): Promise<void> {
  const { run } = shared;
  const dropped = droppedHosts(shared, record);
  if (dropped.length === 0) return;
  const { warn } = run.caller;
  const names = listed(dropped.map(([name]) => name));
  const unknown = listed(unknownMissed(shared.missed, record));
  if (unknown)
    return warn(
      'fleet.prune',
      `Nothing is pruned while ${unknown} cannot be reached: it may be a misspelt entry for ${names}.`,
    );
  if (!run.settings.prune) {
    return warn(
      'fleet.prune',
      `These nodes are no longer in the fleet file, but are still in the cluster: ${names}. --prune removes them.`,
    );
  }
  for (const [name, { ssh }] of dropped) await run.attempt(hostId(ssh), pruneStep(shared, name, record));
}

/** What --prune will do, as rows of the overview. */
export async function describePruning(shared: FleetApplyContext): Promise<string[][]> {
  const { run, plan, missed, control } = shared;
  if (!run.settings.prune || !plan.primary.isMember) return [];
  const record = await control.readRecord(run.caller.signal).catch(() => undefined);
  if (!record)
    return [['others', 'Drain and remove any host that is no longer in the file; they cannot be listed yet']];
  if (unknownMissed(missed, record).length > 0) return [];
  return droppedHosts(shared, record).map(([name, { role, ssh }]) => [
    hostId(ssh),
    `Drain and remove the ${role} ${name}`,
  ]);
}

/**
 * Returns the nodes that were removed from the fleet file, in this order: workers, servers that are not Ready, other
 * servers.
 */
function droppedHosts({ run, plan, nodes }: FleetApplyContext, record: FleetRecord): [string, RecordedHost][] {
  const [ids, names] = [new Set(run.fleet.hosts.map(({ id }) => id)), new Set(plan.hosts.map(({ name }) => name))];
  const rank = ([name, { role }]: [string, RecordedHost]): number =>
    role === 'worker' ? 0 : 1 + Number(isTrue(nodes.get(name), 'Ready'));
  return [...record]
    .filter(([name, { ssh }]) => !names.has(name) && !ids.has(hostId(ssh)))
    .sort((a, b) => rank(a) - rank(b));
}

/**
 * Returns the unreachable hosts that are not in the fleet record. A node that seems to be removed from the file may be
 * one of them.
 */
export function unknownMissed(missed: MissedHost[], record: FleetRecord): string[] {
  const recorded = new Set([...record.values()].map(({ ssh }) => hostId(ssh)));
  return missed.map(({ host }) => host.id).filter((id) => !recorded.has(id));
}

/** The host's volumes are kept on the host. */
function pruneStep(shared: FleetApplyContext, name: string, record: FleetRecord): Step {
  const { run, control } = shared;
  const { role, ssh } = record.get(name) as RecordedHost;
  const judge = async (signal: AbortSignal) => {
    const nodes = await control.nodes(signal);
    const quorum = quorumWithout(name, [...nodes.values()], serversKnownDown(shared, record));
    if (quorum !== 'lost') return { node: nodes.get(name), quorum };
    const message = `Without ${name}, too few working servers would be left for etcd's quorum.`;
    const fix = 'Recover the other servers, or add a server, before you remove this one.';
    throw new SlipwayError('fleet-quorum', message, { fix });
  };
  return {
    id: `prune.${hostId(ssh)}`,
    title: `${hostId(ssh)}: drain and remove the ${role} ${name}`,
    inspect: ({ signal }) => judge(signal).then(() => 'needed'),
    async apply(context) {
      const { signal } = context;
      const { node, quorum } = await judge(signal);
      const { timeout } = run.caller.overrides;
      const host = await reachDropped(shared, name, ssh, node, context);
      if (node && isTrue(node, 'Ready')) await control.drain(node, context, timeout);
      // If the quorum allows it, the Node is deleted last, because a k3s that is still running would register again.
      if (quorum === 'once-removed') {
        await host?.remote.ssh.run(['sh', '-c', STOP_ONCE_REMOVED, 'sh', host.etcd], { asRoot: true, signal });
        await control.deleteNode(name, context, timeout);
      }
      await host?.remote.removeK3s(['fleet', 'leave-host'], { keepData: true }, context);
      await control.deleteNode(name, context, timeout);
      record.delete(name);
      await control.writeRecord(record, signal);
    },
  };
}

/** A Node still reports Ready for almost a minute after its host has failed. */
function serversKnownDown({ run }: FleetApplyContext, record: FleetRecord): Set<string> {
  const missed = new Set(run.failures.keys());
  return new Set([...record].filter(([, { ssh }]) => missed.has(hostId(ssh))).map(([name]) => name));
}

/** Returns undefined if the host has nothing of this node to remove, or cannot be reached. */
async function reachDropped(
  { run, plan }: FleetApplyContext,
  name: string,
  ssh: RecordedHost['ssh'],
  node: Node | undefined,
  activity: Activity,
): Promise<{ remote: RemoteSlipway; etcd: string } | undefined> {
  const target = { ...run.fleet.ssh, ...ssh };
  const login = [target.user, hostId(target)].filter(Boolean).join('@');
  run.caller.note(`Connecting to ${login}, which the cluster has recorded for the node ${name}.`);
  // The host gets no proxy variables, because they may contain a password.
  const remote = run.connect(target, {}, (address) => vouchForNode(run.caller, { name, node, login, address }));
  try {
    await run.lock.take(remote.ssh, run.caller.signal, 'worker');
    await remote.stage(run.payloads, {}, activity);
  } catch (error) {
    if (isTrue(node, 'Ready') || !codeOf(error)?.startsWith('ssh-')) throw error;
    activity.warn(
      'fleet.prune',
      `${hostId(ssh)} cannot be reached as root, so k3s was not removed from it. If it becomes reachable, run \`slipway uninstall --uninstall-k3s\` there.`,
    );
    return undefined;
  }
  // The address may now belong to another machine.
  const { cluster, held } = await remote.inspect({}, activity);
  const own = plan.primary.report.cluster;
  const etcd = join(resolveSettings({}, held).dataDir, ETCD_DIRECTORY);
  if (held.nodeName === name && (!cluster || cluster === own)) return { remote, etcd };
  if (cluster) activity.warn('fleet.prune', `${hostId(ssh)} is no longer the node ${name}, and was not changed.`);
  return undefined;
}

/**
 * Anyone who can write the ConfigMap can put any machine in it, so the record alone is not enough to send the sudo
 * password.
 */
export async function vouchForNode(
  { prompts, settings }: Pick<Caller, 'prompts' | 'settings'>,
  { name, node, login, address }: { name: string; node?: Node; login: string; address: string },
): Promise<void> {
  if (node?.status?.addresses?.some((each) => each.address === address) || isWaived(PRUNE_CHECK, settings)) return;
  const doubt = `${login} requires the sudo password, but ${address} is not an address of the node ${name}.`;
  if (await prompts?.yesOrNo(`${doubt} Send it anyway?`, false)) return;
  throw new SlipwayError('ssh-host-unconfirmed', `${doubt} The password was not sent.`, {
    fix: `If that host is the node, confirm it on a terminal, or pass --skip-check ${PRUNE_CHECK}.`,
  });
}
