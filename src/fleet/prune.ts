import { etcdMembers, quorumOf } from '../distros/k3s/join/quorum.ts';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import type { Activity, Step } from '../engine/step.ts';
import { isTrue } from '../kube/objects.ts';
import type { Node } from '../kube/resources.ts';
import { type Fleet, hostId } from './file.ts';
import { DRAIN_WITHIN_MS, type FleetApplyContext } from './host-steps.ts';
import type { FleetPlan } from './plan.ts';
import type { FleetRecord, RecordedHost } from './record.ts';
import type { RemoteSlipway } from './remote.ts';
import { removeK3s } from './reset.ts';
import type { FleetInspection } from './run.ts';

/** The nodes that an earlier file had and this one has not: workers first, and of the servers the dead ones first. */
export function droppedHosts(
  fleet: Fleet,
  plan: FleetPlan,
  record: FleetRecord,
  nodes: Map<string, Node>,
): [string, RecordedHost][] {
  const [ids, names] = [new Set(fleet.hosts.map(({ id }) => id)), new Set(plan.hosts.map(({ name }) => name))];
  const rank = ([name, { role }]: [string, RecordedHost]): number =>
    role === 'worker' ? 0 : 1 + Number(isTrue(nodes.get(name), 'Ready'));
  return [...record]
    .filter(([name, { ssh }]) => !names.has(name) && !ids.has(hostId(ssh)))
    .sort((a, b) => rank(a) - rank(b));
}

/** The hosts that did not answer and are not on record. Any node that seems dropped may be one of them. */
export function unknownMissed({ missed }: Pick<FleetInspection, 'missed'>, record: FleetRecord): string[] {
  const recorded = new Set([...record.values()].map(({ ssh }) => hostId(ssh)));
  return missed.map(({ host }) => host.id).filter((id) => !recorded.has(id));
}

/** Whether etcd can lose this member, and whether it can do without it even before it is told so. */
export function quorumWithout(name: string, nodes: Node[], down: Set<string>): 'lost' | 'once-removed' | 'kept' {
  const members = etcdMembers(nodes);
  if (!members.some(({ metadata }) => metadata.name === name)) return 'kept';
  const others = members.filter(
    (node) => node.metadata.name !== name && !down.has(node.metadata.name) && isTrue(node, 'Ready'),
  );
  if (others.length >= quorumOf(members.length)) return 'kept';
  return others.length >= quorumOf(members.length - 1) ? 'once-removed' : 'lost';
}

/** The host's volumes stay on it. */
export function pruneStep(shared: FleetApplyContext, name: string, record: FleetRecord): Step {
  const { run, control } = shared;
  const { role, ssh } = record.get(name) as RecordedHost;
  const judge = async (signal: AbortSignal) => {
    const nodes = await control.nodes(signal);
    const quorum = quorumWithout(name, [...nodes.values()], serversKnownDown(shared, record));
    if (quorum !== 'lost') return { node: nodes.get(name), quorum };
    throw new SlipwayError(
      'fleet-quorum',
      `Without ${name}, too few working servers would be left for etcd's quorum.`,
      {
        fix: 'Bring the other servers back, or add one, before you drop this one.',
      },
    );
  };
  return {
    id: `prune.${hostId(ssh)}`,
    title: `${hostId(ssh)}: drain and remove the ${role} ${name}`,
    inspect: ({ signal }) => judge(signal).then(() => 'needed'),
    async apply(context) {
      const { signal } = context;
      const { node, quorum } = await judge(signal);
      const isUp = isTrue(node, 'Ready');
      const remote = await reachDropped(shared, name, record, isUp, context);
      const deleteNode = (): Promise<string> =>
        control.kubectl(['delete', 'node', name, '--ignore-not-found'], { signal });
      if (node && isUp) await control.drain(node, run.given.timeout ?? DRAIN_WITHIN_MS, context);
      // k3s's finalizer holds the deletion until etcd has let the member go.
      // Where quorum allows, the Node goes last, since a k3s that still runs would join again.
      if (quorum === 'once-removed') await deleteNode();
      if (remote) await removeK3s(remote, ['fleet', 'leave-host'], { keepData: true }, context);
      await deleteNode();
      record.delete(name);
      await control.writeRecord(record, signal);
    },
  };
}

/** A Node goes on reading Ready for most of a minute after its host has gone. */
function serversKnownDown({ run }: FleetApplyContext, record: FleetRecord): Set<string> {
  const missed = new Set(run.failures.keys());
  return new Set([...record].filter(([, { ssh }]) => missed.has(hostId(ssh))).map(([name]) => name));
}

/** Undefined where there is nothing of this node's to remove, or no way to. */
async function reachDropped(
  { run, plan }: FleetApplyContext,
  name: string,
  record: FleetRecord,
  isUp: boolean,
  activity: Activity,
): Promise<RemoteSlipway | undefined> {
  const { ssh } = record.get(name) as RecordedHost;
  const remote = run.connect({ ...run.fleet.ssh, ...ssh });
  try {
    await remote.stage(run.payloads, {}, activity);
  } catch (error) {
    if (isUp || !codeOf(error)?.startsWith('ssh-')) throw error;
    activity.warn(
      `${hostId(ssh)} cannot be reached, so k3s stays on it. If it comes back, run \`slipway uninstall --uninstall-k3s\` there.`,
    );
    return undefined;
  }
  // Its address may have gone to another machine since.
  const { cluster, held } = await remote.inspect({}, activity);
  const own = plan.primary.report.cluster;
  if (held.nodeName === name && (!cluster || cluster === own)) return remote;
  if (cluster) activity.warn(`${hostId(ssh)} is no longer the node ${name}, and is left alone.`);
  return undefined;
}
