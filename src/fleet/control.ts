import pLimit from 'p-limit';
import * as z from 'zod/mini';
import { ADMIN_KUBECONFIG } from '../distros/k3s/layout.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { parseVersioned, writtenByNewer } from '../engine/stored.ts';
import { lastLines } from '../host/exec.ts';
import type { SshHost } from '../host/ssh.ts';
import { NodeControl } from '../kube/node-control.ts';
import { CONFIG_MAPS, named, OURS } from '../kube/objects.ts';

const RECORD = named(CONFIG_MAPS, 'slipway-fleet', 'kube-system');
/** sshd allows ten sessions on one connection, and some are needed for the lock and for Slipway itself. */
const SESSIONS = 7;
/** The k3s install script puts k3s in /opt/bin if /usr/local is read-only. */
const KUBECTL = `PATH=$PATH:/opt/bin KUBECONFIG=${ADMIN_KUBECONFIG} exec k3s kubectl "$@"`;

/** Accesses the cluster with k3s's kubectl on a server, so this machine needs only SSH access. */
export class Control extends NodeControl {
  constructor(ssh: SshHost) {
    const limit = pLimit(SESSIONS);
    const kubectl: NodeControl['kubectl'] = async (args, options) => {
      const argv = ['sh', '-c', KUBECTL, 'sh', ...args];
      const { code, stdout, stderr } = await limit(() => ssh.exec(argv, { ...options, asRoot: true }));
      if (code === 0) return stdout;
      throw new SlipwayError('command-failed', `\`kubectl ${args[0]}\` failed on ${ssh.target.host}.`, {
        evidence: lastLines(stderr, 4),
        fix: 'Fix the error above.',
      });
    };
    super(kubectl, 'fleet-drain-failed');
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
    return parseRecord(await this.kubectl(args, { signal }), warn);
  }

  async writeRecord(record: FleetRecord, signal: AbortSignal): Promise<void> {
    const object = { ...RECORD, metadata: { ...RECORD.metadata, labels: OURS }, data: { fleet: recordText(record) } };
    const args = ['apply', '--server-side', '--force-conflicts', '--field-manager=slipway', '--filename=-'];
    await this.kubectl(args, { signal, input: JSON.stringify(object) });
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
  /** The label keys, and the `key:Effect` of the taints, that the fleet file set on this node. */
  labels: z.array(z.string()),
  taints: z.array(z.string()),
});
const record = z.object({ format: z.literal(FORMAT), hosts: z.record(z.string(), recordedHost) });

export type RecordedHost = z.infer<typeof recordedHost>;
/**
 * The nodes that a fleet file has listed, by name. This is how Slipway finds a host after it is removed from the file.
 */
export type FleetRecord = Map<string, RecordedHost>;

/**
 * These are the values that the fleet file and Kubernetes allow. ssh or kubectl could read anything else as an option.
 */
export const SSH_USER = /^\w[\w.@-]*$/;
const SSH_HOST = /^(\w[\w.-]*|[\da-f:]+)$/i;
const NODE_NAME = /^[a-z0-9][a-z0-9.-]*$/;

function isValid(name: string, { host, user = 'root', port = 22, identityFile = '/' }: RecordedHost['ssh']): boolean {
  const isPort = Number.isInteger(port) && port >= 1 && port <= 65_535;
  return (
    NODE_NAME.test(name) && SSH_HOST.test(host) && SSH_USER.test(user) && isPort && /^\/\P{Cc}*$/u.test(identityFile)
  );
}

/**
 * A missing or corrupt record is treated as empty, and an invalid entry is ignored. The only effect is that less is
 * pruned.
 */
export function parseRecord(text: string, warn: Activity['warn'] = () => {}): FleetRecord {
  const stored = parseVersioned(text, record, FORMAT, writtenByNewer('receipt-too-new', "The fleet's record"));
  const hosts: FleetRecord = new Map();
  for (const [name, host] of Object.entries(stored?.hosts ?? {})) {
    if (isValid(name, host.ssh)) hosts.set(name, host);
    else
      warn(
        'fleet.record',
        `The entry ${JSON.stringify(name)} in kube-system/slipway-fleet is not valid, and is ignored.`,
      );
  }
  return hosts;
}

export function recordText(hosts: FleetRecord): string {
  const byName = [...hosts].sort(([a], [b]) => a.localeCompare(b));
  return JSON.stringify(record.parse({ format: FORMAT, hosts: Object.fromEntries(byName) }));
}
