// When etcd removes a member, the member writes a tombstone file and exits, and its service restarts it after 5 s. k3s
// would then join again, or create a new cluster. To prevent that, a watcher on that host stops the service.

import { join } from 'node:path';
import { SlipwayError, toSlipwayError, withEvidence } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { parseJson } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import { type Node, OURS, PODS } from '../../kube/objects.ts';
import { NODE_SETTINGS } from '../../settings/table/cluster.ts';
import { helperImage, runTests } from './join/verify-node.ts';

export const ETCD_DIRECTORY = 'server/db/etcd';
export const STOP_CHECK = 'node.stop-server';

const REQUIRE_DIRECTORY = '[ -d "$1" ] || { echo "$1 is not there" >&2; exit 1; }';
const WATCH = `timeout 3600 sh -c 'until [ -e "$1/tombstone" ]; do [ -d "$1" ] || exit; sleep 1; done
if [ -e /sbin/openrc-run ]; then rc-service k3s stop; else systemctl stop k3s; fi' sh "$1"`;

/**
 * A script to run as root on that host. Its argument is etcd's directory. The watcher survives if Slipway is killed.
 */
export const STOP_ONCE_REMOVED = `${REQUIRE_DIRECTORY}\nnohup ${WATCH} </dev/null >/dev/null 2>&1 &`;

/** k3s records its options and variables in annotations on its Node. */
function dataDirOf({ metadata: { annotations = {} } }: Node): string {
  const args = parseJson<string[]>(annotations['k3s.io/node-args'] ?? '') ?? [];
  const variables = parseJson<Record<string, string>>(annotations['k3s.io/node-env'] ?? '');
  const given = args.findLast((_, at) => /^(-d|--data-dir)$/.test(args[at - 1] ?? ''));
  // k3s also sets that variable itself, to a directory of its binaries inside the data directory.
  return given ?? variables?.K3S_DATA_DIR?.replace(/\/data\/[0-9a-f]{64}$/, '') ?? NODE_SETTINGS.dataDir.default;
}

/**
 * Starts the watcher without SSH, from a pod that chroots into the host. systemd runs the watcher, because the pod's
 * own processes stop with the pod.
 */
export async function stopOnceRemoved(kube: Kube, node: Node, activity: Activity): Promise<void> {
  const { name } = node.metadata;
  const script = `${REQUIRE_DIRECTORY}\nexec systemd-run --collect ${WATCH}`;
  const pod = {
    ...PODS,
    metadata: { name: `slipway-leave-${crypto.randomUUID().slice(0, 8)}`, namespace: 'kube-system', labels: OURS },
    spec: {
      nodeName: name,
      hostPID: true,
      hostNetwork: true,
      restartPolicy: 'Never',
      terminationGracePeriodSeconds: 0,
      automountServiceAccountToken: false,
      tolerations: [{ operator: 'Exists' }],
      volumes: [{ name: 'host', hostPath: { path: '/' } }],
      containers: [
        {
          name: 'leave',
          image: await helperImage(kube),
          imagePullPolicy: 'IfNotPresent',
          command: ['chroot', '/host', '/bin/sh', '-c', script, 'sh', join('/', dataDirOf(node), ETCD_DIRECTORY)],
          volumeMounts: [{ name: 'host', mountPath: '/host' }],
          // SELinux and AppArmor would block the pod's access to the host's systemd.
          securityContext: { seLinuxOptions: { type: 'spc_t' }, appArmorProfile: { type: 'Unconfined' } },
        },
      ],
    },
  };
  const evidence = await runTests(kube, pod, activity).catch((error) => {
    activity.signal.throwIfAborted();
    return withEvidence(toSlipwayError(error));
  });
  if (!evidence) return;
  const message = `${name} is drained, but Slipway could not schedule k3s to stop there, so it would join etcd again.`;
  throw new SlipwayError('node-would-rejoin', message, {
    evidence,
    fix: `With three servers or more, stop k3s on ${name} and run the same command. With two, add --skip-check ${STOP_CHECK}, and stop k3s there as soon as it logs that it was removed.`,
  });
}
