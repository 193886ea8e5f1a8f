// The commands for a cluster's nodes and join tokens: `add-worker`, `verify-node` and `token`.

import pLimit from 'p-limit';
import { listTokens, revokeToken } from '../distros/k3s/join/token.ts';
import { verifyNode } from '../distros/k3s/join/verify-node.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { parallel, type Step } from '../engine/plan.ts';
import type { Kube } from '../kube/client.ts';
import { NODES } from '../kube/objects.ts';
import { suggest, unwrap } from '../settings/input.ts';
import type { Settings } from '../settings/table.ts';
import { locate } from '../target/known.ts';
import { findTarget, openTarget } from '../target/open.ts';
import { FROM_KUBECONFIG } from '../target/select.ts';
import { describeTarget, needsServer, requireRunning, type Target } from '../target/target.ts';
import { type Action, changing, type Report } from './action.ts';
import { isK3sServer } from './cluster-info.ts';

const VERIFIED_AT_ONCE = 32;
const SEE_LIST = 'See `slipway token list`.';
const WHY_NO_WORKER = {
  kind: {
    message: 'kind cannot add a node to an existing cluster.',
    fix: 'Run `slipway uninstall --uninstall-cluster --keep-data`, then `slipway install --cluster-type kind --workers N`.',
  },
  k3s: {
    message: 'A k3s worker is a separate machine, and the join must be run on that machine.',
    fix: 'Run `slipway cluster-info` on the server, and run the join command that it prints on the new machine.',
  },
  existing: {
    message: 'Slipway has no record of a k3d or minikube cluster here to add a worker to.',
    fix: "Select one with --cluster-type, or add the node with your cluster's own tools.",
  },
};

export async function addWorker(caller: Caller): Promise<Action> {
  const ref = (await locate(caller.settings)) ?? FROM_KUBECONFIG;
  // This is checked before the cluster is opened. Opening k3s would ask for root, and the command would then fail
  // anyway.
  if (ref.type !== 'k3d' && ref.type !== 'minikube') {
    const { message, fix } = WHY_NO_WORKER[ref.type];
    throw new SlipwayError('cannot-add-worker', message, { fix });
  }
  const target = await openTarget(caller, ref);
  const local = target.local as NonNullable<Target['local']>;
  requireRunning(local);
  return {
    ...changing(target),
    plan: local.distro.addWorker?.(local.site),
    async report() {
      const nodes = (await (await target.cluster.kube(caller.signal)).list(NODES)).map(({ metadata }) => metadata.name);
      return { json: { nodes }, text: [`The new worker is Ready. The cluster's nodes are ${nodes.join(', ')}.`] };
    },
  };
}

export async function verifyNodes(caller: Caller, operands: string[]): Promise<Action> {
  const { kube, ...about } = await openServer(caller, 'verify-node');
  const all = await kube.list(NODES);
  const known = all.map(({ metadata }) => metadata.name);
  const asked = operands.map((name) => name.toLowerCase());
  const unknown = asked.find((name) => !known.includes(name));
  if (unknown)
    throw usageError('bad-usage', `There is no node ${unknown}.${suggest(unknown, known)}`, 'See `kubectl get nodes`.');
  const limit = pLimit(VERIFIED_AT_ONCE);
  const nodes = all.filter(({ metadata }) => asked.length === 0 || asked.includes(metadata.name));
  const steps = nodes.map(
    (node): Step => ({
      id: `verify.${node.metadata.name}`,
      title: `Test the pod network of ${node.metadata.name}`,
      bookkeeping: true,
      apply: (context) => limit(() => verifyNode(kube.until(context.signal), node, all, context)),
    }),
  );
  const where = nodes.length === 1 ? nodes[0]?.metadata.name : `all ${nodes.length} nodes`;
  return {
    ...about,
    plan: parallel(...steps),
    keepGoing: true,
    report: async () => ({ text: [`Pods on ${where} reach cluster DNS and the API, and their logs can be read.`] }),
  };
}

export async function listJoinTokens(caller: Caller): Promise<Report> {
  const { kube, settings } = await openServer(caller, 'token list');
  const tokens = await listTokens(kube);
  const rows = tokens.map(({ id, expires, description }) => [id, expires ?? 'never', description ?? '']);
  const text = rows.length > 0 ? { table: [['ID', 'EXPIRES', 'DESCRIPTION'], ...rows] } : 'There are no join tokens.';
  return { settings, json: { tokens }, text: [text] };
}

export async function revokeJoinToken(caller: Caller, [written = '']: string[]): Promise<Action> {
  // A whole token is accepted too, because users usually have the token and not its ID.
  const id = /^(?:k10\w*::)?([a-z0-9]{6})(?:\.\w*)?$/.exec(unwrap(written).toLowerCase())?.[1];
  if (!id) throw usageError('bad-usage', "A token's ID is six letters and digits.", SEE_LIST);
  const { kube, ...about } = await openServer(caller, 'token revoke');
  if (!(await listTokens(kube)).some((token) => token.id === id))
    throw new SlipwayError('token-unknown', `There is no join token ${id}: it may have expired already.`, {
      fix: SEE_LIST,
    });
  return {
    ...about,
    plan: {
      id: 'token.revoke',
      title: `Revoke the join token ${id}`,
      apply: ({ signal }) => revokeToken(kube.until(signal), id),
    },
    nextCommands: [['slipway token list', 'Show the tokens that are still valid']],
    report: async () => ({
      text: [`No more workers can join with ${id}. Workers that already joined with it are not affected.`],
    }),
  };
}

/** These commands take no lock and no Lease, so they also work during an install. */
async function openServer(
  caller: Caller,
  command: string,
): Promise<{ kube: Kube; target: string; settings: Settings }> {
  const target = await findTarget(withoutLocks(caller));
  if (target.local && !isK3sServer(target)) throw needsServer(command);
  return { kube: await target.cluster.kube(caller.signal), target: describeTarget(target), settings: target.settings };
}
