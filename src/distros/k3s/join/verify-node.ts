import { createHash } from 'node:crypto';
import { withTimeout } from '../../../engine/async.ts';
import { messageOf, SlipwayError } from '../../../engine/errors.ts';
import type { Activity } from '../../../engine/plan.ts';
import { lastLines } from '../../../host/exec.ts';
import type { Kube } from '../../../kube/client.ts';
import { CONFIG_MAPS, condition, isTrue, type KubeObject, type Node, OURS, PODS } from '../../../kube/objects.ts';
import { troubleWatcher } from '../../../kube/pod-trouble.ts';
import { waitForObject } from '../../../kube/watch.ts';

const NAMESPACE = 'kube-system';
const BUSYBOX = 'docker.io/rancher/mirrored-library-busybox:1.37.0';
const CLEAN_UP_MS = 10_000;

/** The second search domain is svc.DOMAIN. It tries a few times, since a new node's routes and rules take a moment. */
const LOOK_UP = `name=kubernetes.default.$(awk '$1 == "search" { print $3 }' /etc/resolv.conf)
for try in 1 2 3 4 5 6 7 8; do timeout 2 nslookup -type=a "$name" && exit; sleep 1; done
echo "No answer for $name from $(grep nameserver /etc/resolv.conf)"; exit 1`;

/** Runs a pod on the node that looks a Service up, and reads its log. Both cross the network between nodes. */
export async function verifyNode(kube: Kube, node: Node, { progress }: Activity): Promise<void> {
  const { name } = node.metadata;
  if (!isTrue(node, 'Ready')) {
    throw new SlipwayError('node-not-ready', `The node ${name} is not Ready.`, {
      evidence: condition(node, 'Ready')?.message,
      fix: 'See `slipway status` on that node.',
    });
  }
  const pod = await kube.create(lookUpPod(name, await helperImage(kube)));
  try {
    const troubleWith = troubleWatcher(kube);
    const phase = await waitForObject(
      kube,
      PODS,
      pod.metadata,
      async (live) => {
        if (!live) return 'Failed';
        progress((await troubleWith(live)) ?? `Pod ${live.metadata.name} is ${live.status?.phase}`);
        return ['Succeeded', 'Failed'].find((end) => end === live.status?.phase);
      },
      { recheckMs: 2_000 },
    );
    const path = `${await kube.pathOf(PODS, NAMESPACE, pod.metadata.name)}/log`;
    const log = await kube.text({ path }).catch((error) => {
      throw new SlipwayError('node-logs-unreadable', `The log of a pod on ${name} cannot be read.`, {
        evidence: error instanceof SlipwayError ? error.evidence : messageOf(error),
        fix: "Open TCP port 10250 on the node to the servers. Behind a proxy, add the node's address to the servers' NO_PROXY.",
      });
    });
    if (phase === 'Succeeded') return;
    throw new SlipwayError('node-dns-failed', `A pod on ${name} cannot reach cluster DNS.`, {
      evidence: lastLines(log, 3),
      fix: "Open UDP port 8472 (with --wireguard, 51820) between all nodes, in their firewalls and the provider's.",
    });
  } finally {
    await kube.until(withTimeout(CLEAN_UP_MS)).remove(pod);
  }
}

/** The image of k3s's own volume helper, which an offline node has too. */
async function helperImage(kube: Kube): Promise<string> {
  const helper = (await kube.get(CONFIG_MAPS, 'local-path-config', NAMESPACE))?.data?.['helperPod.yaml'];
  return /image: *["']?([^\s"']+)/.exec(helper ?? '')?.[1] ?? BUSYBOX;
}

function lookUpPod(nodeName: string, image: string): KubeObject {
  const unique = createHash('sha256').update(`${nodeName} ${Date.now()}`).digest('hex').slice(0, 10);
  return {
    ...PODS,
    metadata: { name: `slipway-verify-${unique}`, namespace: NAMESPACE, labels: OURS },
    spec: {
      nodeName,
      restartPolicy: 'Never',
      terminationGracePeriodSeconds: 0,
      automountServiceAccountToken: false,
      tolerations: [{ operator: 'Exists' }],
      securityContext: { runAsNonRoot: true, runAsUser: 65534, seccompProfile: { type: 'RuntimeDefault' } },
      containers: [
        {
          name: 'look-up',
          image,
          imagePullPolicy: 'IfNotPresent',
          command: ['sh', '-c', LOOK_UP.replaceAll('$', '$$$$')],
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: ['ALL'] } },
        },
      ],
    },
  };
}
