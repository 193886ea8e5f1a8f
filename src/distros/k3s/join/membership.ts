import { join } from 'node:path';
import { pollUntil, withTimeout } from '../../../engine/async.ts';
import { valueAt } from '../../../engine/values.ts';
import { exists, readText } from '../../../host/files.ts';
import type { Kube } from '../../../kube/client.ts';
import { DirectReads } from '../../../kube/direct-reads.ts';
import { isTrue, LEASES, type Node } from '../../../kube/objects.ts';
import type { Settings } from '../../../settings/table.ts';
import { localServerUrl, optionText, sourcedOptions } from '../in-force.ts';
import type { Role } from '../layout.ts';
import { type Answer, ask, jsonOf } from './reach.ts';
import { clusterCa } from './token.ts';

/** The port of a worker's local load balancer, which knows every server. */
const BALANCER_PORT = 6444;

type MemberSettings = Pick<Settings, 'dataDir' | 'nodeName' | 'server'>;

export function kubeletCertificate({ dataDir }: MemberSettings): string {
  return join(dataDir, 'agent/client-kubelet.crt');
}

/** Whether this host has joined the cluster. After that it needs no token, and its data cannot simply be deleted. */
export function isEnrolled(role: Role, settings: MemberSettings): Promise<boolean> {
  return exists(role === 'server' ? join(settings.dataDir, 'server/db/etcd/member') : kubeletCertificate(settings));
}

/** The hash of the CA of the cluster that this host belongs to. */
export async function ownCaHash({ dataDir }: MemberSettings): Promise<string | undefined> {
  return clusterCa((await readText(join(dataDir, 'agent/server-ca.crt'))) ?? '')?.hash;
}

/** Reads this host's Node with the kubelet's certificate. Returns undefined if no server responds. */
export async function ownNode(
  role: Role,
  settings: MemberSettings,
  signal: AbortSignal,
): Promise<Node | 'absent' | undefined> {
  const answer = await askAsKubelet(role, settings, `/api/v1/nodes/${settings.nodeName}`, signal);
  return answer?.status === 404 ? 'absent' : jsonOf<Node>(answer);
}

export async function serverVersion(
  role: Role,
  settings: MemberSettings,
  signal: AbortSignal,
): Promise<string | undefined> {
  return jsonOf<{ gitVersion?: string }>(await askAsKubelet(role, settings, '/version', signal))?.gitVersion;
}

/** Returns undefined if no server responds. */
export async function askAsKubelet(
  role: Role,
  settings: MemberSettings,
  path: string,
  signal: AbortSignal,
): Promise<Answer | undefined> {
  const files = ['server-ca.crt', 'client-kubelet.crt', 'client-kubelet.key'];
  const [ca, cert, key] = await Promise.all(files.map((name) => readText(join(settings.dataDir, 'agent', name))));
  if (!ca || !cert || !key) return undefined;
  if (role === 'server') {
    using reads = new DirectReads({ ca, cert, key });
    const answer = await reads.read(new URL(path, localServerUrl()), { method: 'GET', headers: {}, signal });
    if (answer && answer.status < 500) return answer;
  }
  for (const server of [
    role === 'server'
      ? localServerUrl()
      : `https://127.0.0.1:${optionText(sourcedOptions(), 'lb-server-port') ?? BALANCER_PORT}`,
    settings.server ?? [],
  ].flat()) {
    const answer = await ask(server, path, { ca, cert, key }, signal).catch(() => signal.throwIfAborted());
    if (answer && answer.status < 500) return answer;
  }
  return undefined;
}

export function isServerNode({ metadata: { labels = {} } }: Node): boolean {
  return ['control-plane', 'etcd'].some((role) => `node-role.kubernetes.io/${role}` in labels);
}

/** A kubelet renews its Lease every 10 s. */
const HEARTBEAT_WITHIN_MS = 40_000;

/** A Node shows Ready for almost a minute after it has failed, so this also waits for a new heartbeat. */
export async function isHeardFrom(kube: Kube, node: Node, signal: AbortSignal): Promise<boolean> {
  if (!isTrue(node, 'Ready')) return false;
  const patience = withTimeout(HEARTBEAT_WITHIN_MS, signal);
  const heartbeat = async (): Promise<unknown> =>
    valueAt(await kube.until(patience).get(LEASES, node.metadata.name, 'kube-node-lease'), 'spec', 'renewTime');
  try {
    const first = await heartbeat();
    return await pollUntil(async () => (await heartbeat()) !== first, patience, 1_000);
  } catch {
    signal.throwIfAborted();
    return false;
  }
}

export function etcdMembers(nodes: Node[]): Node[] {
  return nodes.filter(({ metadata }) => metadata.labels?.['node-role.kubernetes.io/etcd'] === 'true');
}

export function quorumOf(servers: number): number {
  return Math.floor(servers / 2) + 1;
}

/** Whether etcd has quorum without this member: never (`lost`), only after its removal, or even before it (`kept`). */
export function quorumWithout(name: string, nodes: Node[], down: Set<string>): 'lost' | 'once-removed' | 'kept' {
  const members = etcdMembers(nodes);
  if (!members.some(({ metadata }) => metadata.name === name)) return 'kept';
  const others = members.filter(
    (node) => node.metadata.name !== name && !down.has(node.metadata.name) && isTrue(node, 'Ready'),
  );
  if (others.length >= quorumOf(members.length)) return 'kept';
  return others.length >= quorumOf(members.length - 1) ? 'once-removed' : 'lost';
}

export function quorumWarning(servers: number): string | undefined {
  if (servers % 2 === 1) return undefined;
  const outcome = servers === 2 ? 'stops if either fails' : `survives no more failures than with ${servers - 1}`;
  return `With ${servers} servers the cluster needs ${quorumOf(servers)} of them, so it ${outcome}. Use an odd number.`;
}
