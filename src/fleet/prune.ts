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
    return warn('fleet.prune', `Nothing is pruned while ${unknown} cannot be reached: that may be ${names}, misspelt.`);
  if (!run.settings.prune) {
    return warn('fleet.prune', `No longer in the file, and left in the cluster: ${names}. --prune removes them.`);
  }
  for (const [name, { ssh }] of dropped) await run.attempt(hostId(ssh), pruneStep(shared, name, record));
}

/** What --prune will do, as rows of the overview. */
export async function describePruning(shared: FleetApplyContext): Promise<string[][]> {
  const { run, plan, missed, control } = shared;
  if (!run.settings.prune || !plan.primary.isMember) return [];
  const record = await control.readRecord(run.caller.signal).catch(() => undefined);
  if (!record) return [['others', 'Drain and remove any host dropped from the file; the cluster cannot name them yet']];
  if (unknownMissed(missed, record).length > 0) return [];
  return droppedHosts(shared, record).map(([name, { role, ssh }]) => [
    hostId(ssh),
    `Drain and remove the ${role} ${name}`,
  ]);
}

/** The nodes that an earlier file had and this one has not: workers first, and of the servers the dead ones first. */
function droppedHosts({ run, plan, nodes }: FleetApplyContext, record: FleetRecord): [string, RecordedHost][] {
  const [ids, names] = [new Set(run.fleet.hosts.map(({ id }) => id)), new Set(plan.hosts.map(({ name }) => name))];
  const rank = ([name, { role }]: [string, RecordedHost]): number =>
    role === 'worker' ? 0 : 1 + Number(isTrue(nodes.get(name), 'Ready'));
  return [...record]
    .filter(([name, { ssh }]) => !names.has(name) && !ids.has(hostId(ssh)))
    .sort((a, b) => rank(a) - rank(b));
}

/** The hosts that did not answer and are not on record. Any node that seems dropped may be one of them. */
export function unknownMissed(missed: MissedHost[], record: FleetRecord): string[] {
  const recorded = new Set([...record.values()].map(({ ssh }) => hostId(ssh)));
  return missed.map(({ host }) => host.id).filter((id) => !recorded.has(id));
}

/** The host's volumes stay on it. */
function pruneStep(shared: FleetApplyContext, name: string, record: FleetRecord): Step {
  const { run, control } = shared;
  const { role, ssh } = record.get(name) as RecordedHost;
  const judge = async (signal: AbortSignal) => {
    const nodes = await control.nodes(signal);
    const quorum = quorumWithout(name, [...nodes.values()], serversKnownDown(shared, record));
    if (quorum !== 'lost') return { node: nodes.get(name), quorum };
    const message = `Without ${name}, too few working servers would be left for etcd's quorum.`;
    const fix = 'Bring the other servers back, or add one, before you drop this one.';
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
      // Where quorum allows, the Node goes last, since a k3s that still runs would join again.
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

/** A Node goes on reading Ready for most of a minute after its host has gone. */
function serversKnownDown({ run }: FleetApplyContext, record: FleetRecord): Set<string> {
  const missed = new Set(run.failures.keys());
  return new Set([...record].filter(([, { ssh }]) => missed.has(hostId(ssh))).map(([name]) => name));
}

/** Undefined where there is nothing of this node's to remove, or no way to. */
async function reachDropped(
  { run, plan }: FleetApplyContext,
  name: string,
  ssh: RecordedHost['ssh'],
  node: Node | undefined,
  activity: Activity,
): Promise<{ remote: RemoteSlipway; etcd: string } | undefined> {
  const target = { ...run.fleet.ssh, ...ssh };
  const login = [target.user, hostId(target)].filter(Boolean).join('@');
  run.caller.note(`Connecting to ${login}, which the cluster's record gives for the node ${name}.`);
  // It gets no proxy variables, which may hold a password.
  const remote = run.connect(target, {}, (address) => vouchForNode(run.caller, { name, node, login, address }));
  try {
    await run.lock.take(remote.ssh, run.caller.signal, 'worker');
    await remote.stage(run.payloads, {}, activity);
  } catch (error) {
    if (isTrue(node, 'Ready') || !codeOf(error)?.startsWith('ssh-')) throw error;
    activity.warn(
      'fleet.prune',
      `${hostId(ssh)} cannot be reached as root, so k3s stays on it. If it comes back, run \`slipway uninstall --uninstall-k3s\` there.`,
    );
    return undefined;
  }
  // Its address may have gone to another machine since.
  const { cluster, held } = await remote.inspect({}, activity);
  const own = plan.primary.report.cluster;
  const etcd = join(resolveSettings({}, held).dataDir, ETCD_DIRECTORY);
  if (held.nodeName === name && (!cluster || cluster === own)) return { remote, etcd };
  if (cluster) activity.warn('fleet.prune', `${hostId(ssh)} is no longer the node ${name}, and is left alone.`);
  return undefined;
}

/** Whoever can write one ConfigMap can name any machine, so the record alone earns no host the sudo password. */
export async function vouchForNode(
  { prompts, settings }: Pick<Caller, 'prompts' | 'settings'>,
  { name, node, login, address }: { name: string; node?: Node; login: string; address: string },
): Promise<void> {
  if (node?.status?.addresses?.some((each) => each.address === address) || isWaived(PRUNE_CHECK, settings)) return;
  const doubt = `${login} wants the sudo password, but ${address} is not an address of the node ${name}.`;
  if (await prompts?.yesOrNo(`${doubt} Send it anyway?`, false)) return;
  throw new SlipwayError('ssh-host-unconfirmed', `${doubt} It was not sent.`, {
    fix: `If that host is the node, confirm it on a terminal, or give --skip-check ${PRUNE_CHECK}.`,
  });
}
