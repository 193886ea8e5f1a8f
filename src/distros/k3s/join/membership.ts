import { join } from 'node:path';
import { exists, readText } from '../../../host/files.ts';
import type { Node } from '../../../kube/objects.ts';
import type { Settings } from '../../../settings/table.ts';
import { API_PORT, type Role } from '../layout.ts';
import { ask, jsonOf } from './reach.ts';
import { clusterCa } from './token.ts';

/** A worker's own balancer, which knows every server. */
const BALANCER_PORT = 6444;

type MemberSettings = Pick<Settings, 'dataDir' | 'nodeName' | 'server'>;

export function kubeletCertificate({ dataDir }: MemberSettings): string {
  return join(dataDir, 'agent/client-kubelet.crt');
}

/** Whether the cluster has taken this host in, after which it needs no token, and cannot simply be wiped. */
export function isEnrolled(role: Role, settings: MemberSettings): Promise<boolean> {
  return exists(role === 'server' ? join(settings.dataDir, 'server/db/etcd/member') : kubeletCertificate(settings));
}

/** The hash of the CA of the cluster that this host belongs to. */
export async function ownCaHash({ dataDir }: MemberSettings): Promise<string | undefined> {
  return clusterCa((await readText(join(dataDir, 'agent/server-ca.crt'))) ?? '')?.hash;
}

/** This host's Node, asked for with the kubelet's own certificate; undefined while no server answers. */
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

async function askAsKubelet(role: Role, settings: MemberSettings, path: string, signal: AbortSignal) {
  const files = ['server-ca.crt', 'client-kubelet.crt', 'client-kubelet.key'];
  const [ca, cert, key] = await Promise.all(files.map((name) => readText(join(settings.dataDir, 'agent', name))));
  if (!ca || !cert || !key) return undefined;
  for (const server of [
    `https://127.0.0.1:${role === 'server' ? API_PORT : BALANCER_PORT}`,
    settings.server ?? [],
  ].flat()) {
    const answer = await ask(server, path, { ca, cert, key }, signal).catch(() => signal.throwIfAborted());
    if (answer && answer.status < 500) return answer;
  }
  return undefined;
}

export function etcdMembers(nodes: Node[]): Node[] {
  return nodes.filter(({ metadata }) => metadata.labels?.['node-role.kubernetes.io/etcd'] === 'true');
}

export function quorumOf(servers: number): number {
  return Math.floor(servers / 2) + 1;
}

export function quorumWarning(servers: number): string | undefined {
  if (servers % 2 === 1) return undefined;
  const outcome = servers === 2 ? 'stops if either fails' : `survives no more failures than with ${servers - 1}`;
  return `With ${servers} servers the cluster needs ${quorumOf(servers)} of them, so it ${outcome}. Use an odd number.`;
}
