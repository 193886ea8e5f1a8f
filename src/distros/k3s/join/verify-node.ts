import { randomBytes } from 'node:crypto';
import { withTimeout } from '../../../engine/async.ts';
import { messageOf, SlipwayError } from '../../../engine/errors.ts';
import type { Activity } from '../../../engine/plan.ts';
import { lastLines } from '../../../host/exec.ts';
import { isPublic } from '../../../host/facts/addresses.ts';
import { explainBlockers } from '../../../kube/blockers.ts';
import type { Kube } from '../../../kube/client.ts';
import {
  CONFIG_MAPS,
  condition,
  isTrue,
  type KubeObject,
  type Node,
  OURS,
  PODS,
  type Pod,
} from '../../../kube/objects.ts';
import { troubleWatcher } from '../../../kube/pod-trouble.ts';
import { waitForObject } from '../../../kube/watch.ts';
import { tunnelPorts } from './pod-network.ts';

const NAMESPACE = 'kube-system';
const BUSYBOX = 'docker.io/rancher/mirrored-library-busybox:1.37.0';
const CLEAN_UP_MS = 10_000;

const KUBELET_PORT = 10250;
const FLANNEL = 'flannel.alpha.coreos.com';
const FAILED = 'No response from';

/**
 * The second search domain is svc.DOMAIN. Each test is retried, because a new node's network rules take a moment to
 * apply.
 */
const TOOLS = `name=kubernetes.default.$(awk '$1 == "search" { print $3 }' /etc/resolv.conf)
case $KUBERNETES_SERVICE_HOST in *:*) type=aaaa ;; *) type=a ;; esac
dns() { timeout 2 nslookup -type=$type "$name" "$1"; }
tcp() { timeout 3 nc -w 2 "$1" "$2" </dev/null; }
must() {
  what=$1 tries=$2; shift 2
  for try in $(seq $tries); do "$@" >/dev/null 2>&1 && return; sleep 1; done
  echo "${FAILED} $what at $2"; exit 1
}`;

const askDns = (address: string): string => `must DNS 8 dns ${address}`;

/**
 * Tests that a pod on the node can reach DNS and the API, and that a pod on another node can reach this node. Reading
 * the pods' logs tests the connection from the servers, which in k3s is a tunnel that the node opens.
 */
export async function verifyNode(kube: Kube, node: Node, nodes: Node[], activity: Activity): Promise<void> {
  const { name } = node.metadata;
  if (!isTrue(node, 'Ready')) {
    throw new SlipwayError('node-not-ready', `The node ${name} is not Ready.`, {
      evidence: condition(node, 'Ready')?.message,
      fix: 'See `slipway status` on that node.',
    });
  }
  const [image, dnsPods] = await Promise.all([
    helperImage(kube),
    kube.list(PODS, { namespace: NAMESPACE, labels: 'k8s-app=kube-dns' }),
  ]);
  const [dnsPod] = dnsPods;
  if (dnsPod && !dnsPods.some((pod) => isTrue(pod, 'Ready'))) {
    throw new SlipwayError(
      'node-dns-failed',
      `Cluster DNS has no ready pod, so the network of ${name} cannot be tested.`,
      {
        evidence: await explainBlockers(kube, dnsPod),
        fix: `Fix the pod ${dnsPod.metadata.name} in ${NAMESPACE}, then run the same command.`,
      },
    );
  }
  // The Service may route to a DNS pod on the client's own node, so DNS pods on other nodes are queried directly.
  const dnsOn = (isWanted: (nodeName?: string) => boolean): string[] =>
    dnsPods
      .filter((pod) => isTrue(pod, 'Ready') && !pod.metadata.deletionTimestamp && isWanted(pod.spec?.nodeName))
      .flatMap((pod) => pod.status?.podIPs?.map(({ ip }) => askDns(ip)) ?? []);
  const outward = [
    `for server in $(awk '$1 == "nameserver" { print $2 }' /etc/resolv.conf); do ${askDns('$server')}; done`,
    ...dnsOn((on) => on !== name),
    'must API 4 tcp $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT',
  ];
  const failure = await runTests(kube, testPod(name, image, outward), activity);
  if (failure?.includes(`${FAILED} API`)) {
    throw new SlipwayError('node-api-failed', `A pod on ${name} cannot reach the Kubernetes API.`, {
      evidence: failure,
      fix: `Open the addresses in \`kubectl get endpointslice kubernetes\` to this node. ${FOR_OTHER_NETWORK}`,
    });
  }
  if (failure) throw noDns(name, node, failure);

  const peer = peerOf(node, nodes);
  if (!peer) return;
  const port = node.status?.daemonEndpoints?.kubeletEndpoint?.Port ?? KUBELET_PORT;
  const inward = [...dnsOn((on) => on === name), `must kubelet 2 tcp ${addressOf(node)} ${port}`];
  const evidence = await runTests(kube, testPod(peer.metadata.name, image, inward), activity);
  if (!evidence) return;
  if (!evidence.includes(`${FAILED} kubelet`)) throw noDns(peer.metadata.name, node, evidence);
  const message = `A pod on ${peer.metadata.name} cannot reach the kubelet of ${name}, so its metrics cannot be collected from there.`;
  if (areApart(node, peer)) {
    const fix = `Between networks that requires --node-external-ip on ${name}, with TCP ${port} open there.`;
    return activity.warn('node.kubelet', `${message} ${fix}`);
  }
  throw new SlipwayError('node-kubelet-unreachable', message, {
    evidence,
    fix: `Open TCP port ${port} on ${name} to the other nodes.`,
  });
}

const FOR_OTHER_NETWORK = 'For a node in another network, the server needs --node-external-ip and --wireguard.';

const annotation = ({ metadata }: Node, name: string): string | undefined =>
  metadata.annotations?.[`${FLANNEL}/${name}`];
const externalIpOf = (node: Node): string | undefined =>
  annotation(node, 'public-ip-overwrite') ?? annotation(node, 'public-ipv6-overwrite');

/** Returns the address that k3s's metrics-server would use. */
function addressOf(node: Node): string {
  return externalIpOf(node) ?? node.status?.addresses?.find(({ type }) => type === 'InternalIP')?.address ?? '';
}

/** Whether two nodes are in different networks, between which only the pod network's tunnel has to be open. */
function areApart(one: Node, other: Node): boolean {
  return !!(externalIpOf(one) ?? externalIpOf(other)) || isPublic(addressOf(one)) !== isPublic(addressOf(other));
}

/** Prefers a server, because every node must be able to communicate with the servers. */
function peerOf(node: Node, nodes: Node[]): Node | undefined {
  const others = nodes.filter((each) => each.metadata.name !== node.metadata.name && isTrue(each, 'Ready'));
  return (
    others.find(({ metadata }) => metadata.labels?.['node-role.kubernetes.io/control-plane'] !== undefined) ?? others[0]
  );
}

function noDns(from: string, node: Node, evidence: string): SlipwayError {
  const isWireguard = annotation(node, 'backend-type') === 'wireguard';
  const ports = tunnelPorts(isWireguard, !!annotation(node, 'public-ipv6'));
  const nat = isWireguard ? FOR_OTHER_NETWORK : 'With NAT between them, the cluster needs --wireguard.';
  return new SlipwayError('node-dns-failed', `A pod on ${from} cannot reach cluster DNS.`, {
    evidence,
    fix: `Open ${ports} between all nodes, in their firewalls and the provider's. ${nat}`,
  });
}

/** Returns the end of the pod's log if a test failed. */
export async function runTests(kube: Kube, wanted: KubeObject, { progress }: Activity): Promise<string | undefined> {
  const pod = (await kube.create(wanted)) as Pod;
  const name = pod.spec?.nodeName;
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
        fix: `The node must reach each address in \`kubectl get endpointslice kubernetes\`, where it opens a tunnel. ${FOR_OTHER_NETWORK} Behind a proxy, add the node's address to the servers' NO_PROXY. With no tunnel, open TCP port ${KUBELET_PORT} on the node.`,
      });
    });
    if (phase === 'Succeeded') return undefined;
    // A container that could not be started has no log.
    const { status } = ((await kube.read(pod)) ?? pod) as Pod;
    return (
      lastLines(log, 3) ||
      status?.containerStatuses?.[0]?.state?.terminated?.message ||
      'The pod failed without any output'
    );
  } finally {
    await kube.until(withTimeout(CLEAN_UP_MS)).remove(pod);
  }
}

/** Returns the image of k3s's own volume helper, because an offline node has that image too. */
export async function helperImage(kube: Kube): Promise<string> {
  const helper = (await kube.get(CONFIG_MAPS, 'local-path-config', NAMESPACE))?.data?.['helperPod.yaml'];
  return /image: *["']?([^\s"']+)/.exec(helper ?? '')?.[1] ?? BUSYBOX;
}

function testPod(nodeName: string, image: string, tests: string[]): KubeObject {
  const unique = randomBytes(5).toString('hex');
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
          name: 'test',
          image,
          imagePullPolicy: 'IfNotPresent',
          command: ['sh', '-c', [TOOLS, ...tests].join('\n').replaceAll('$', '$$$$')],
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: ['ALL'] } },
        },
      ],
    },
  };
}
