import pLimit from 'p-limit';
import * as z from 'zod/mini';
import { ADMIN_KUBECONFIG } from '../distros/k3s/layout.ts';
import { pollUntil, withDeadline } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { parseVersioned, writtenByNewer } from '../engine/stored.ts';
import { lastLines } from '../host/exec.ts';
import type { RemoteOptions, SshHost } from '../host/ssh.ts';
import { CONFIG_MAPS, type Node, named, OURS } from '../kube/objects.ts';

const RECORD = named(CONFIG_MAPS, 'slipway-fleet', 'kube-system');
/** On a node that a fleet run cordoned, so that the next run knows it from one that someone else did. */
export const CORDONED = 'slipway/cordoned';
const DRAIN_WITHIN_MS = 300_000;
const DELETE_WITHIN_MS = 300_000;
/** sshd allows ten sessions on a connection, and the lock and Slipway itself need theirs. */
const SESSIONS = 7;
/** sudo's PATH may lack both places where k3s can be. */
const KUBECTL = `PATH=$PATH:/usr/local/bin:/opt/bin KUBECONFIG=${ADMIN_KUBECONFIG} exec k3s kubectl "$@"`;

/** The cluster, through k3s's own kubectl on a server. So SSH is all that this machine needs to reach. */
export class Control {
  private readonly limit = pLimit(SESSIONS);

  constructor(private readonly ssh: SshHost) {}

  kubectl(args: string[], options: RemoteOptions): Promise<string> {
    return this.limit(async () => {
      const { code, stdout, stderr } = await this.ssh.exec(['sh', '-c', KUBECTL, 'sh', ...args], {
        ...options,
        asRoot: true,
      });
      if (code === 0) return stdout;
      throw new SlipwayError('command-failed', `\`kubectl ${args[0]}\` failed on ${this.ssh.target.host}.`, {
        evidence: lastLines(stderr, 4),
        fix: 'Mend what it reports.',
      });
    });
  }

  async nodes(signal: AbortSignal, name?: string): Promise<Map<string, Node>> {
    const only = name ? [`--field-selector=metadata.name=${name}`] : [];
    const text = await this.kubectl(['get', 'nodes', '--output=json', '--request-timeout=60s', ...only], { signal });
    const { items } = JSON.parse(text.slice(text.indexOf('{'))) as { items: Node[] };
    return new Map(items.map((node) => [node.metadata.name, node]));
  }

  async readRecord(signal: AbortSignal, warn?: Activity['warn']): Promise<FleetRecord> {
    const { name, namespace } = RECORD.metadata;
    const args = [
      'get',
      'configmap',
      name,
      `--namespace=${namespace}`,
      '--ignore-not-found',
      '--output=jsonpath={.data.fleet}',
    ];
    const text = await this.kubectl(args, { signal });
    return parseRecord(text.slice(text.indexOf('{')), warn);
  }

  async writeRecord(record: FleetRecord, signal: AbortSignal): Promise<void> {
    const object = { ...RECORD, metadata: { ...RECORD.metadata, labels: OURS }, data: { fleet: recordText(record) } };
    const args = ['apply', '--server-side', '--force-conflicts', '--field-manager=slipway', '--filename=-'];
    await this.kubectl(args, { signal, input: JSON.stringify(object) });
  }

  /** Disruption budgets are honoured, and a pod that nothing would make again is not evicted: either stops the drain. */
  async drain(
    { metadata: { name }, spec }: Node,
    { signal, progress }: Activity,
    timeoutMs = DRAIN_WITHIN_MS,
  ): Promise<void> {
    progress('Draining');
    if (!spec?.unschedulable)
      await this.kubectl(['annotate', '--overwrite', 'node', name, `${CORDONED}=true`], { signal });
    const args = ['drain', name, '--ignore-daemonsets', '--delete-emptydir-data', `--timeout=${timeoutMs}ms`];
    await this.kubectl(args, { signal, onLine: progress }).catch(async (error) => {
      signal.throwIfAborted();
      await this.uncordon(name, signal);
      throw new SlipwayError('fleet-drain-failed', `${name} could not be drained, and stays in service.`, {
        evidence: error instanceof SlipwayError ? error.evidence : undefined,
        fix: 'Move or delete the pods that it names, or allow longer with --timeout.',
      });
    });
  }

  /** k3s's finalizer holds a server's Node until etcd has let the member go. The API may fail while etcd elects a leader. */
  deleteNode(name: string, activity: Activity, ms = DELETE_WITHIN_MS): Promise<void> {
    const message = `The Node ${name} was not gone within ${ms / 1000} s.`;
    return withDeadline(activity, { ms, message }, async ({ signal, progress }) => {
      await this.kubectl(['delete', 'node', name, '--ignore-not-found', '--wait=false'], { signal });
      progress('Waiting for its Node to go');
      const isGone = async (): Promise<boolean> =>
        (await this.nodes(signal, name).catch(() => undefined))?.has(name) === false;
      await pollUntil(isGone, signal, 1_000);
    });
  }

  /** Only a cordon of our own is lifted. */
  async uncordon(name: string, signal: AbortSignal): Promise<void> {
    if (!(await this.nodes(signal, name)).get(name)?.metadata.annotations?.[CORDONED]) return;
    const patch = { metadata: { annotations: { [CORDONED]: null } }, spec: { unschedulable: null } };
    await this.kubectl(['patch', 'node', name, '--type=merge', `--patch=${JSON.stringify(patch)}`], { signal });
  }
}

const FORMAT = 1;

const recordedHost = z.object({
  role: z.enum(['server', 'worker']),
  ssh: z.object({
    host: z.string(),
    user: z.optional(z.string()),
    port: z.optional(z.number()),
    identityFile: z.optional(z.string()),
  }),
  /** The keys of the labels, and the `key:Effect` of the taints, that the fleet file gave it. */
  labels: z.array(z.string()),
  taints: z.array(z.string()),
});
const record = z.object({ format: z.literal(FORMAT), hosts: z.record(z.string(), recordedHost) });

export type RecordedHost = z.infer<typeof recordedHost>;
/** The nodes that a fleet file has had, by name. It is how a host is found again after it is dropped from the file. */
export type FleetRecord = Map<string, RecordedHost>;

/** What the fleet file and Kubernetes allow. Anything else could be read as an option by ssh or kubectl. */
export const SSH_USER = /^\w[\w.@-]*$/;
const SSH_HOST = /^(\w[\w.-]*|[\da-f:]+)$/i;
const NODE_NAME = /^[a-z0-9][a-z0-9.-]*$/;

function isValid(name: string, { host, user = 'root', port = 22, identityFile = '/' }: RecordedHost['ssh']): boolean {
  const isPort = Number.isInteger(port) && port >= 1 && port <= 65_535;
  return (
    NODE_NAME.test(name) && SSH_HOST.test(host) && SSH_USER.test(user) && isPort && /^\/\P{Cc}*$/u.test(identityFile)
  );
}

/** A missing or damaged record is an empty one, and an invalid entry is left out: that only means less is pruned. */
export function parseRecord(text: string, warn: (text: string) => void = () => {}): FleetRecord {
  const stored = parseVersioned(text, record, FORMAT, writtenByNewer('receipt-too-new', "The fleet's record"));
  const hosts: FleetRecord = new Map();
  for (const [name, host] of Object.entries(stored?.hosts ?? {})) {
    if (isValid(name, host.ssh)) hosts.set(name, host);
    else warn(`The entry ${JSON.stringify(name)} in kube-system/slipway-fleet is not valid, and is ignored.`);
  }
  return hosts;
}

export function recordText(hosts: FleetRecord): string {
  const byName = [...hosts].sort(([a], [b]) => a.localeCompare(b));
  return JSON.stringify(record.parse({ format: FORMAT, hosts: Object.fromEntries(byName) }));
}
