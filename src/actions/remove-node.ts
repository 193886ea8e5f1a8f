// `remove-node`: drains a node, deletes it, and deletes the volumes that would keep pods waiting for it.

import { etcdMembers, isHeardFrom, isServerNode } from '../distros/k3s/join/membership.ts';
import { binary } from '../distros/k3s/layout.ts';
import { STOP_CHECK, stopOnceRemoved } from '../distros/k3s/leave.ts';
import { ensureTool } from '../download/tools.ts';
import { whileWatching } from '../engine/async.ts';
import type { Caller } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import { isWaived, warn } from '../engine/findings.ts';
import type { Activity, Step } from '../engine/plan.ts';
import { DEFAULT_TIMEOUT_MS } from '../engine/runner.ts';
import { run as runProgram } from '../host/exec.ts';
import { describeVolume, retain } from '../kept-data/volumes.ts';
import { mapConcurrent, removeAll } from '../kube/apply.ts';
import { withKubeconfig } from '../kube/child-kubeconfig.ts';
import { type Kube, orAbsent } from '../kube/client.ts';
import {
  contentsOf,
  fullName,
  listPlacement,
  type NodeContents,
  SELECTED_NODE,
  usesClaim,
} from '../kube/node-contents.ts';
import { NodeControl } from '../kube/node-control.ts';
import { isTrue, NODES, type Node, PODS } from '../kube/objects.ts';
import { waitForObject } from '../kube/watch.ts';
import { waive } from '../preflight/check.ts';
import { suggest, unwrap } from '../settings/input.ts';
import { findTarget } from '../target/open.ts';
import { commandForTarget, needsServer, requireRunning, type Target } from '../target/target.ts';
import { type Action, changing, type Report } from './action.ts';
import { BUDGET_CHECK, removalFindings, requireRemovable, serversDown } from './remove-node-checks.ts';

/** The kind of receipt entry that distinguishes a repeated command from a misspelt node name. */
const REMOVED_NODE = 'removed-node';
/**
 * The fraction of the step's timeout that the drain may use. The rest is for uncordoning the node if the drain fails.
 */
const DRAIN_SHARE = 0.8;

export async function run(caller: Caller, [written = '']: string[]): Promise<Action | Report> {
  const { signal } = caller;
  const name = unwrap(written)
    .toLowerCase()
    .replace(/^nodes?\//, '');
  const target = await findTarget(caller);
  const { cluster, settings, local, receipt } = target;
  if (receipt.cluster.role === 'worker') throw needsServer('remove-node');
  if (local) requireRunning(local);
  const placement = await listPlacement(await cluster.kube(signal));
  const { nodes } = placement;
  const node = nodes.find(({ metadata }) => metadata.name === name);
  const contents = contentsOf(name, placement);
  const volumes = settings.keepData ? [] : contents.volumes;
  if (!node && volumes.length + contents.pods.length + contents.waiting.length === 0) {
    if (receipt.find(REMOVED_NODE, name)) return { settings, text: [`The node ${name} was already removed.`] };
    const known = nodes.map(({ metadata }) => metadata.name);
    throw usageError('node-unknown', `There is no node ${name}.${suggest(name, known)}`, 'See `kubectl get nodes`.');
  }
  const down = node && isServerNode(node) ? await serversDown(target, nodes, signal) : new Set<string>();
  if (node) requireRemovable(node, nodes, target, down);
  // A firewall or a single lost request can make a running server appear to be down.
  if (node && down.has(name) && isTrue(node, 'Ready')) {
    caller.note(`${name} is Ready, but its API is unreachable from this host. Waiting for its kubelet to report.`);
    if (await isHeardFrom(await cluster.kube(signal), node, signal)) down.delete(name);
  }

  const isRunningMember = !!node && etcdMembers([node]).length > 0 && !down.has(name);
  const stop: Step | false = isRunningMember &&
    !isWaived(STOP_CHECK, settings) && {
      id: 'node.stop',
      title: `Set k3s on ${name} to stop after it is removed from etcd`,
      apply: async (context) => stopOnceRemoved(await cluster.kube(context.signal), node, context),
    };
  const container = node && local && cluster.capabilities.ours && local.distro.removeWorker?.(local.site, name);
  const silent =
    down.has(name) &&
    warn(
      'node.silent',
      `${name} is unreachable, so it is not drained, and k3s there is not stopped. If that k3s runs again, it can join etcd again.`,
      'Uninstall k3s there, or keep that machine off.',
    );
  const findings = waive(
    [...removalFindings(name, nodes, contents, settings.keepData), ...(silent ? [silent] : [])],
    settings,
  );
  const files = container ? 'until the cluster is removed' : `on ${name}`;
  return {
    ...changing(target),
    // A receipt would add a remote cluster to the list of clusters on this host.
    receipt: local && receipt,
    json: { node: { name, role: node && (isServerNode(node) ? 'server' : 'worker') } },
    findings,
    removes: [
      ...(node ? [`the node ${name}, with the emptyDir volumes of its pods`] : []),
      ...(stop
        ? [`its etcd member; a pod with root access to that host sets k3s to stop, so that it does not join again`]
        : []),
      ...(container ? [`the container or VM ${name}, with all data that exists only inside it`] : []),
      ...contents.unmanaged.map((pod) => `pod ${fullName(pod)}, which no controller recreates`),
      ...volumes.map((each) => `${describeVolume(each)}: its PV${each.claim ? ' and its PVC' : ''}`),
    ],
    keeps: [
      ...(volumes.length > 0 ? [`the files of those volumes, ${files}`] : []),
      ...(settings.keepData ? contents.volumes.map(describeVolume) : []),
    ],
    plan: [
      node && isTrue(node, 'Ready') && !down.has(name) && drainStep(target, node),
      stop,
      container,
      node && deleteStep(target, node),
      {
        id: 'node.release',
        title: `Delete the pods${volumes.length > 0 ? ' and volumes' : ''} that remain on ${name}`,
        apply: async (context) => release(await cluster.kube(context.signal), name, { ...contents, volumes }),
      },
    ],
    nextCommands: [[commandForTarget(target, 'kubectl', 'get', 'nodes'), 'Show the remaining nodes']],
    report: async () => ({
      text: [`\nThe node ${name} is removed.`, !container && adviceFor(target, node, contents.volumes.length > 0)],
    }),
  };
}

function controlOf({ cluster, settings }: Target, activity: Activity): NodeControl {
  return new NodeControl(async (args, options) => {
    const kubectl = cluster.type === 'k3s' ? [binary(), 'kubectl'] : [await ensureTool('kubectl', settings, activity)];
    const context = cluster.access.context ? [`--context=${cluster.access.context}`] : [];
    return withKubeconfig(cluster.access, (env) => runProgram([...kubectl, ...context, ...args], { ...options, env }));
  }, 'node-drain-failed');
}

function drainStep(target: Target, node: Node): Step {
  const { cluster, settings } = target;
  const { name } = node.metadata;
  // The user has agreed to lose the pods that have no controller.
  const flags = ['--force', ...(isWaived(BUDGET_CHECK, settings) ? ['--disable-eviction'] : [])];
  const ms = Math.round((settings.timeout ?? DEFAULT_TIMEOUT_MS) * DRAIN_SHARE);
  return {
    id: 'node.drain',
    title: `Drain ${name}`,
    // A machine that has just gone down is still Ready, and would never confirm that its pods have stopped. So the
    // drain ends when the Node is no longer Ready.
    apply: (context) =>
      whileWatching(
        context.signal,
        (signal) => controlOf(target, context).drain(node, { ...context, signal }, ms, flags),
        async (signal) => waitForObject(await cluster.kube(signal), NODES, { name }, (live) => !isTrue(live, 'Ready')),
      ),
  };
}

function deleteStep(target: Target, node: Node): Step {
  const { name } = node.metadata;
  return {
    id: 'node.delete',
    title: `Delete the Node ${name}`,
    async apply(context) {
      if (isServerNode(node)) {
        // Another server may have failed during the drain.
        const nodes = await (await target.cluster.kube(context.signal)).list(NODES);
        requireRemovable(node, nodes, target, await serversDown(target, nodes, context.signal));
      }
      await context.receipt.record({ kind: REMOVED_NODE, id: name, scope: 'cluster' });
      await controlOf(target, context).deleteNode(name, context, target.settings.timeout);
    },
  };
}

/**
 * Only the volumes that were shown to the user are deleted. The PV is deleted last, because a rerun finds the other
 * objects through it.
 */
async function release(kube: Kube, name: string, { volumes, waiting }: NodeContents): Promise<void> {
  // No kubelet will confirm that these pods have stopped, and a PVC cannot be deleted while one of them uses it.
  await mapConcurrent(await kube.list(PODS, { fields: `spec.nodeName=${name}` }), async ({ metadata }) => {
    const path = String(await kube.pathOf(PODS, metadata.namespace, metadata.name));
    await orAbsent(
      kube.request({ method: 'DELETE', path, body: { gracePeriodSeconds: 0, preconditions: { uid: metadata.uid } } }),
    );
  });
  await mapConcurrent(waiting, (claim) =>
    orAbsent(kube.patch(claim, { metadata: { annotations: { [SELECTED_NODE]: null } } })),
  );
  await mapConcurrent(volumes, async ({ volume, claim }) => {
    await retain(kube, volume);
    if (claim) {
      await removeAll(kube, [claim]);
      // A StatefulSet creates the PVC again when it creates the pod.
      const pending = await kube.list(PODS, { namespace: claim.metadata.namespace, fields: 'spec.nodeName=' });
      const ofSets = pending.filter(({ metadata }) => metadata.ownerReferences?.[0]?.kind === 'StatefulSet');
      for (const pod of ofSets.filter((each) => usesClaim(each, claim))) await kube.remove(pod);
    }
    await removeAll(kube, [volume]);
  });
}

function adviceFor({ cluster, local, settings }: Target, node: Node | undefined, hasVolumes: boolean): string {
  const isK3s = local ? cluster.type === 'k3s' : node?.status?.nodeInfo?.kubeletVersion.includes('+k3s');
  if (!isK3s) return 'Stop or delete its machine too: a kubelet that is restarted registers again.';
  const keep = hasVolumes && settings.keepData ? ' --keep-data' : '';
  const erases =
    hasVolumes && !keep ? ' The command deletes the files of its volumes, unless you add --keep-data.' : '';
  return `If that machine still has k3s, it can join again when k3s restarts. Run this command on that machine.${erases}\n  slipway uninstall --uninstall-k3s${keep}`;
}
