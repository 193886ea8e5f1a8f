import { optionsInForce } from '../distros/k3s/in-force.ts';
import { issueToken, joinLine, outerAddress, serverUrl } from '../distros/k3s/join/token.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { userEntries } from '../distros/user-kubeconfig.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { describeTime } from '../engine/values.ts';
import { commandLine } from '../host/exec.ts';
import { isTrue, NODES } from '../kube/objects.ts';
import { findTarget } from '../target/open.ts';
import { describeCluster, requireRunning, type Target } from '../target/target.ts';
import type { Report } from './action.ts';

const DEFAULT_TTL_MS = 3_600_000;
const HOW_TO_GROW = {
  k3d: 'To add a worker on this host, run `slipway add-worker`.',
  minikube: 'To add a worker on this host, run `slipway add-worker`.',
  kind: 'kind cannot add a node to an existing cluster. Pass --workers when you create the cluster.',
  existing: 'To add a worker, use the tool that created this cluster.\nFor k3s, run this command on a server.',
  k3s: 'This was a dry run, so no join token was created.',
};

export async function run(caller: Caller): Promise<Report> {
  const target = await findTarget(withoutLocks(caller));
  const { cluster, settings, local } = target;
  if (cluster.type === 'k3s' && installedRole() === 'worker') {
    const text = [`This host is a worker of ${settings.server}.\nTo get a join command, run this command on a server.`];
    return { settings, text, json: { cluster: { type: 'k3s', role: 'worker', server: settings.server } } };
  }
  if (local) requireRunning(local);
  const kube = await cluster.kube(caller.signal);
  const [version, nodes] = await Promise.all([kube.version(), kube.list(NODES)]);
  const server = isK3sServer(target) ? await ownServerUrl(target) : kube.connection.server;
  const ready = nodes.filter((node) => isTrue(node, 'Ready')).length;
  const entry = userEntries(target.receipt).at(-1);
  const [file, context] = [entry?.file ?? cluster.access.files.join(':'), entry?.context ?? kube.connection.context];
  // KUBECONFIG accepts a list of files, but --kubeconfig does not.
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
    changed: isK3sServer(target) && settings.dryRun,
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

/** Creates a token that expires, and returns the command that joins a worker with it. The command is never logged. */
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
    changed: true,
    unredactedJson: { join: { command, server, token, expires } },
    text: [
      `\nTo add a worker, run this on it before ${describeTime(expires)}:`,
      { unredacted: `  ${command}`, isCommand: true },
      !settings.releaseUrl && `First copy Slipway (${process.execPath}) to /usr/local/bin there.`,
      settings.caFile && `First copy the CA file ${settings.caFile} to the same path there.`,
      `\`slipway token revoke ${id}\` revokes its token, and \`slipway cluster-info\` creates a new one.`,
    ],
  };
}

/** The address at which other machines reach this host's k3s server. */
async function ownServerUrl({ settings }: Target): Promise<string> {
  const port = (await optionsInForce('server')).get('https-listen-port')?.at(-1);
  return serverUrl(outerAddress(settings), port);
}
