import { join } from 'node:path';
import { exists, readText } from '../../../host/files.ts';
import type { Node } from '../../../kube/resources.ts';
import type { Settings } from '../../../settings/table.ts';
import { API_PORT, type Role } from '../layout.ts';
import { ask, jsonOf } from './ask.ts';
import { clusterCa } from './token.ts';

/** A worker's own balancer, which knows every server. */
const BALANCER_PORT = 6444;

type Place = Pick<Settings, 'dataDir' | 'nodeName' | 'server'>;

export function kubeletCertificate({ dataDir }: Place): string {
  return join(dataDir, 'agent/client-kubelet.crt');
}

/** Whether the cluster has taken this host in, after which it needs no token, and cannot simply be wiped. */
export function isEnrolled(role: Role, place: Place): Promise<boolean> {
  return exists(role === 'server' ? join(place.dataDir, 'server/db/etcd/member') : kubeletCertificate(place));
}

/** The hash of the CA of the cluster that this host belongs to. */
export async function ownCaHash({ dataDir }: Place): Promise<string | undefined> {
  return clusterCa((await readText(join(dataDir, 'agent/server-ca.crt'))) ?? '')?.hash;
}

/** This host's Node, asked for with the kubelet's own certificate; undefined while no server answers. */
export async function ownNode(role: Role, place: Place, signal: AbortSignal): Promise<Node | 'absent' | undefined> {
  const answer = await askAsKubelet(role, place, `/api/v1/nodes/${place.nodeName}`, signal);
  return answer?.status === 404 ? 'absent' : jsonOf<Node>(answer);
}

export async function serverVersion(role: Role, place: Place, signal: AbortSignal): Promise<string | undefined> {
  return jsonOf<{ gitVersion?: string }>(await askAsKubelet(role, place, '/version', signal))?.gitVersion;
}

async function askAsKubelet(role: Role, place: Place, path: string, signal: AbortSignal) {
  const files = ['server-ca.crt', 'client-kubelet.crt', 'client-kubelet.key'];
  const [ca, cert, key] = await Promise.all(files.map((name) => readText(join(place.dataDir, 'agent', name))));
  if (!ca || !cert || !key) return undefined;
  for (const server of [
    `https://127.0.0.1:${role === 'server' ? API_PORT : BALANCER_PORT}`,
    place.server ?? [],
  ].flat()) {
    const answer = await ask(server, path, { ca, cert, key }, signal).catch(() => signal.throwIfAborted());
    if (answer && answer.status < 500) return answer;
  }
  return undefined;
}
