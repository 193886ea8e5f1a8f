// The commands on a cluster's nodes and on what admits them: `cluster-info`, `add-worker`, `verify-node` and `token`.

import pLimit from 'p-limit';
import { optionsInForce } from '../distros/k3s/in-force.ts';
import { issueToken, listTokens, revokeToken } from '../distros/k3s/join/bootstrap-tokens.ts';
import { joinLine, serverUrl } from '../distros/k3s/join/join-line.ts';
import { verifyNode } from '../distros/k3s/join/verify-node.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { userEntries } from '../distros/user-kubeconfig.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { parallel, type Step } from '../engine/plan.ts';
import { commandLine } from '../host/exec.ts';
import type { Kube } from '../kube/client.ts';
import { isTrue, NODES } from '../kube/objects.ts';
import { suggest, unwrap } from '../settings/input.ts';
import type { Settings } from '../settings/table.ts';
import { locate } from '../target/known.ts';
import { findTarget, openTarget } from '../target/open.ts';
import { FROM_KUBECONFIG } from '../target/select.ts';
import { describeCluster, describeTarget, requireRunning, type Target } from '../target/target.ts';
import { type Action, changing, type Report } from './action.ts';

const DEFAULT_TTL_MS = 3_600_000;
const HOW_TO_GROW = {
  k3d: 'To add a worker on this host, run `slipway add-worker`.',
  minikube: 'To add a worker on this host, run `slipway add-worker`.',
  kind: 'kind cannot add a node to a cluster: give --workers when you make one.',
  existing: 'Workers are added the way this cluster was made.\nFor k3s, run this command on a server.',
  k3s: 'This was a dry run: no join token was made.',
};
const VERIFIED_AT_ONCE = 32;
const SEE_LIST = 'See `slipway token list`.';
const WHY_NO_WORKER = {
  kind: {
    message: "kind cannot add a node: it fixes a cluster's nodes when it makes the cluster.",
    fix: 'Run `slipway uninstall --uninstall-cluster --keep-data`, then `slipway install --cluster-type kind --workers N`.',
  },
  k3s: {
    message: 'A k3s worker is another machine, and is joined from there.',
    fix: 'Run `slipway cluster-info` on the server, and paste its join line into the new machine.',
  },
  existing: {
    message: 'Slipway knows no k3d or minikube cluster here to add a worker to.',
    fix: "Name one with --cluster-type, or add the node with your cluster's own tools.",
  },
};

export async function clusterInfo(caller: Caller): Promise<Report> {
  const target = await findTarget(withoutLocks(caller));
  const { cluster, settings, local } = target;
  if (cluster.type === 'k3s' && installedRole() === 'worker') {
    const text = [`This host is a worker of ${settings.server}.\nFor a join line, run this command on a server.`];
    return { settings, text, json: { cluster: { type: 'k3s', role: 'worker', server: settings.server } } };
  }
  if (local) requireRunning(local);
  const kube = await cluster.kube(caller.signal);
  const [version, nodes] = await Promise.all([kube.version(), kube.list(NODES)]);
  const server = isK3sServer(target) ? await ownServerUrl(target) : kube.connection.server;
  const ready = nodes.filter((node) => isTrue(node, 'Ready')).length;
  const entry = userEntries(target.receipt).at(-1);
  const [file, context] = [entry?.file ?? cluster.access.files.join(':'), entry?.context ?? kube.connection.context];
  // Only the variable takes a list of files.
  const kubectl = file.includes(':')
    ? `KUBECONFIG=${commandLine([file])} kubectl`
    : commandLine(['kubectl', '--kubeconfig', file]);
  const table = [
    ['Cluster', describeCluster(target)],
    ['API', `${server} (${version})`],
    ['Nodes', `${ready} of ${nodes.length} Ready`],
  ];
  return {
    settings,
    json: {
      cluster: { type: cluster.type, server, version, nodes: nodes.length, ready },
      kubeconfig: { file, context },
    },
    text: [{ table }, `\nUse the cluster:\n  ${kubectl} ${commandLine(['--context', context, 'get', 'nodes'])}`],
    next: async () =>
      isK3sServer(target) && !settings.dryRun
        ? joinCommandReport(caller, target, 'cluster-info')
        : { text: [`\n${HOW_TO_GROW[cluster.type]}`] },
  };
}

export function isK3sServer({ cluster }: Target): boolean {
  return cluster.type === 'k3s' && installedRole() === 'server';
}

/** Makes a token that expires, and gives the command that joins a worker with it. That never reaches the log. */
export async function joinCommandReport({ signal }: Caller, target: Target, madeBy: string): Promise<Report> {
  const { cluster, settings } = target;
  const [kube, server] = await Promise.all([cluster.kube(signal), ownServerUrl(target)]);
  const request = {
    ttlMs: settings.ttl ?? DEFAULT_TTL_MS,
    description: settings.tokenDescription ?? `slipway ${madeBy}`,
  };
  const { id, token, expires } = await issueToken(kube, cluster.access, request);
  const command = joinLine(server, token, settings);
  return {
    unredactedJson: { join: { command, server, token, expires } },
    text: [
      `\nTo add a worker, run this on it before ${expires.replace('T', ' ').replace('Z', ' UTC')}:`,
      { unredacted: `  ${command}` },
      !settings.releaseUrl && `First copy Slipway (${process.execPath}) to /usr/local/bin there.`,
      settings.caFile && `First copy the CA file ${settings.caFile} to the same path there.`,
      `\`slipway token revoke ${id}\` ends that token early.\n\`slipway cluster-info\` makes another.`,
    ],
  };
}

/** The address at which other machines reach this host's k3s server. */
async function ownServerUrl({ settings }: Target): Promise<string> {
  const port = (await optionsInForce('server')).get('https-listen-port')?.at(-1);
  return serverUrl(String(settings.publicAddress ?? settings.nodeIp), port);
}

export async function addWorker(caller: Caller): Promise<Action> {
  const ref = (await locate(caller.settings)) ?? FROM_KUBECONFIG;
  // Settled before the cluster is opened, since for k3s that would ask for root only to refuse.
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
      title: `Look up a Service from a pod on ${node.metadata.name}`,
      apply: (context) => limit(() => verifyNode(kube.until(context.signal), node, context)),
    }),
  );
  const where = nodes.length === 1 ? nodes[0]?.metadata.name : `all ${nodes.length} nodes`;
  return {
    ...about,
    plan: parallel(...steps),
    keepGoing: true,
    report: async () => ({ text: [`Pods on ${where} reach cluster DNS, and their logs can be read.`] }),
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
  // A whole token is taken too, since that is what people have at hand.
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
    report: async () => ({ text: [`${id} admits no more workers. Those that joined with it stay.`] }),
  };
}

/** These commands take no lock and no Lease, so they also work during an install. */
async function openServer(
  caller: Caller,
  command: string,
): Promise<{ kube: Kube; target: string; settings: Settings }> {
  const target = await findTarget(withoutLocks(caller));
  if (target.local && !isK3sServer(target)) {
    throw new SlipwayError('not-a-server', `\`slipway ${command}\` needs a k3s server, and this host is not one.`, {
      fix: "Run it on a server, or give --kubeconfig an administrator's file.",
    });
  }
  return { kube: await target.cluster.kube(caller.signal), target: describeTarget(target), settings: target.settings };
}
