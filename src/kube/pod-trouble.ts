import type { CoreV1Event, V1Taint, V1Toleration } from '@kubernetes/client-node';
import { pullFix } from '../download/registry.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Kube, listApiVersions, unlessForbidden } from './client.ts';
import {
  CONFIG_MAPS,
  condition,
  EVENTS,
  type KubeObject,
  type Live,
  NODES,
  type Node,
  PODS,
  type Pod,
} from './objects.ts';

/** This is long enough for the scheduler and the kubelet to retry, and for an autoscaler to report an event. */
const PATIENCE_MS = 12_000;
/** An autoscaler checks only periodically, and may be configured to delay a scale-up for new pods. */
const AUTOSCALER_PATIENCE_MS = 90_000;
/** The kubelet reports these errors for a slow disk or API server, and recovers from them without help. */
const SLOW = /deadline exceeded|timed out waiting|failed to reserve container name/;
const AWAITS_VOLUME = /PersistentVolumeClaim/i;
const NODES_EVERY_MS = 2_000;
const PULL_ERRORS = ['ErrImagePull', 'ImagePullBackOff', 'InvalidImageName', 'ErrImageNeverPull'];
const PULL_REFUSED = /not found|unknown|denied|unauthorized|forbidden|invalid|x509|no match for platform/i;
const PULL_LIMITED = /toomanyrequests|429 Too Many Requests|rate limit/i;

/** Why a pod is not running. `patienceMs` is how long this state may last before the wait fails. */
export interface Trouble {
  text: string;
  patienceMs: number;
  error: SlipwayError;
}

export function troubleOf(pod: Pod): Trouble | undefined {
  const name = `${pod.metadata.namespace}/${pod.metadata.name}`;
  const scheduled = condition(pod, 'PodScheduled');
  if (scheduled?.reason === 'Unschedulable') {
    const fix = 'Free resources on a node, uncordon it or remove its taint, then run the same command.';
    const patienceMs = AWAITS_VOLUME.test(scheduled.message ?? '') ? Number.POSITIVE_INFINITY : PATIENCE_MS;
    return toTrouble(
      'pod-unschedulable',
      `Pod ${name} cannot be scheduled on any node`,
      scheduled.message,
      fix,
      patienceMs,
    );
  }
  const containers = [...(pod.status?.initContainerStatuses ?? []), ...(pod.status?.containerStatuses ?? [])];
  for (const { image, state } of containers) {
    const { reason = '', message = '' } = state?.waiting ?? {};
    if (PULL_ERRORS.includes(reason) && PULL_LIMITED.test(message)) {
      const fix = 'Use --registry-mirror, log the nodes in to the registry, or install from an offline bundle.';
      return toTrouble('image-rate-limited', `The registry is rate-limiting pulls of ${image}`, message, fix, 0);
    }
    if (PULL_ERRORS.includes(reason)) {
      const usualFix = "Check the image's name and that nodes can reach its registry (--registry-mirror, --ca-file).";
      const fix = pullFix(image ?? '', usualFix);
      const final = PULL_REFUSED.test(message) || reason.endsWith('Name') || reason.endsWith('NeverPull');
      const patienceMs = final ? 0 : PATIENCE_MS * 2;
      return toTrouble('image-pull-failed', `The image ${image} cannot be pulled`, message, fix, patienceMs);
    }
    if (['CreateContainerConfigError', 'CreateContainerError', 'RunContainerError'].includes(reason)) {
      const fix = `See \`kubectl -n ${pod.metadata.namespace} describe pod ${pod.metadata.name}\`.`;
      return toTrouble(
        'pod-cannot-start',
        `Pod ${name} cannot start`,
        message,
        fix,
        SLOW.test(message) ? Number.POSITIVE_INFINITY : PATIENCE_MS,
      );
    }
    if (reason === 'CrashLoopBackOff') {
      const fix = `See \`kubectl -n ${pod.metadata.namespace} logs --previous ${pod.metadata.name}\`.`;
      return toTrouble('pod-crashing', `Pod ${name} keeps crashing`, message, fix, PATIENCE_MS * 5);
    }
  }
  return undefined;
}

function toTrouble(code: string, text: string, evidence: string | undefined, fix: string, patienceMs: number): Trouble {
  const error = new SlipwayError(code, `${text}.`, { evidence, fix });
  return { text: evidence ? `${text}: ${evidence}` : text, patienceMs, error };
}

/**
 * Returns a function that says what blocks a pod, and that throws when the problem has lasted too long to be temporary.
 */
export function troubleWatcher(kube: Kube): (pod: Pod) => Promise<string | undefined> {
  const firstSeen = new Map<string, number>();
  const nodes = recentNodes(kube);
  return async (pod) => {
    const trouble = troubleOf(pod);
    if (!trouble) return undefined;
    const key = `${pod.metadata.uid}/${trouble.error.code}`;
    const starting = trouble.error.code === 'pod-unschedulable' && startingNode(await nodes(), pod);
    // The timeout restarts while a node is starting, so that the scheduler gets the full time once the node is ready.
    if (starting || !firstSeen.has(key)) firstSeen.set(key, Date.now());
    if (starting) return starting;
    const lastedMs = Date.now() - (firstSeen.get(key) ?? 0);
    if (lastedMs < trouble.patienceMs) return trouble.text;
    const hope =
      trouble.error.code === 'pod-unschedulable'
        ? await findPendingCapacity(kube, pod, lastedMs)
        : trouble.error.code === 'image-pull-failed' && trouble.patienceMs > 0 && (await findActivePull(kube, pod));
    if (!hope) throw trouble.error;
    return `${hope}. ${trouble.text}`;
  };
}

async function findPendingCapacity(kube: Kube, pod: Pod, lastedMs: number): Promise<string | undefined> {
  if (pod.status?.nominatedNodeName) return `Other pods are being preempted on ${pod.status.nominatedNodeName}`;
  const reasons = (await listEvents(kube, pod)).map(({ reason }) => reason);
  if (reasons.includes('TriggeredScaleUp') || reasons.includes('Nominated')) return 'A node is being added';
  // deletionTimestamp is the end of the pod's grace period. Until then the pod keeps its resource requests and host
  // ports.
  const leaving = (await kube.list(PODS, { namespace: pod.metadata.namespace })).find(
    ({ metadata }) => Date.parse(metadata.deletionTimestamp ?? '') + PATIENCE_MS > Date.now(),
  );
  if (leaving) return `Pod ${leaving.metadata.name} is still stopping`;
  const mayScale = lastedMs < AUTOSCALER_PATIENCE_MS && !reasons.includes('NotTriggerScaleUp');
  return mayScale && (await hasAutoscaler(kube)) ? 'The autoscaler may add a node' : undefined;
}

/** Detects Karpenter (also used by EKS Auto Mode and AKS), GKE Autopilot, or the Kubernetes Cluster Autoscaler. */
export async function hasAutoscaler(kube: Kube): Promise<boolean> {
  const [apis, status] = await Promise.all([
    listApiVersions(kube),
    unlessForbidden(kube.get(CONFIG_MAPS, 'cluster-autoscaler-status', 'kube-system')),
  ]);
  return !!status || apis.some((api) => /^(karpenter\.sh|auto\.gke\.io)\//.test(api));
}

/** A pod's status still shows the last failure while the next pull is running, so this reads the events. */
async function findActivePull(kube: Kube, pod: Pod): Promise<string | undefined> {
  const last = (await listEvents(kube, pod)).at(-1);
  return last?.reason === 'Pulling' || last?.reason === 'Pulled' ? 'The kubelet is trying again' : undefined;
}

/**
 * The scheduler's message does not name the taints, so the Nodes are read to distinguish temporary taints from
 * permanent ones.
 */
function startingNode(nodes: Node[] | undefined, pod: Pod): string | undefined {
  if (nodes?.length === 0) return 'No node has registered';
  for (const node of nodes ?? []) {
    const taint = temporaryTaint(node, pod);
    const ready = condition(node, 'Ready');
    const why = ready?.status !== 'True' && ready?.message ? ` (${ready.message})` : '';
    if (taint) return `The node ${node.metadata.name} still has the taint ${taint}${why}`;
  }
  return undefined;
}

/**
 * Returns a function that lists the Nodes from a short-lived cache. The result is undefined if RBAC forbids the list.
 */
function recentNodes(kube: Kube): () => Promise<Node[] | undefined> {
  let last: { at: number; nodes: Promise<Node[] | undefined> } | undefined;
  return () => {
    if (!last || Date.now() - last.at > NODES_EVERY_MS)
      last = { at: Date.now(), nodes: unlessForbidden(kube.list(NODES)) };
    return last.nodes;
  };
}

/** Lists events with the latest last. They are sorted here, because a repeated event is updated in place. */
export async function listEvents(
  kube: Kube,
  { kind, metadata }: KubeObject,
  type?: 'Warning',
): Promise<Live<CoreV1Event>[]> {
  // In its events, the kubelet uses the Node's name as the UID.
  const about = kind === NODES.kind ? `kind=Node,involvedObject.name=${metadata.name}` : `uid=${metadata.uid}`;
  const fields = `involvedObject.${about}${type ? `,type=${type}` : ''}`;
  const timeOf = ({ series, lastTimestamp, eventTime }: Live<CoreV1Event>): number =>
    Date.parse(String(series?.lastObservedTime ?? lastTimestamp ?? eventTime)) || 0;
  return (await kube.list(EVENTS, { namespace: metadata.namespace, fields })).toSorted((a, b) => timeOf(a) - timeOf(b));
}

/** The newest warning event of an object, which is often the only information about what blocks it. */
export async function lastWarning(kube: Kube, object: KubeObject): Promise<string | undefined> {
  return (await listEvents(kube, object, 'Warning')).at(-1)?.message;
}

/** Kubernetes, a cloud controller, or a network or storage driver removes these taints when a new node can run pods. */
const PASSING =
  /^node\.kubernetes\.io\/(not-ready|network-unavailable)$|^node\.(cloudprovider\.kubernetes|cluster\.x-k8s)\.io\/uninitialized$|^karpenter\.sh\/unregistered$|\/agent-not-ready$/;

/** Returns the key of a taint that blocks this pod on the node, if all such taints are temporary. */
export function temporaryTaint(node: Node, pod: Pod): string | undefined {
  const blocking = blockingTaints(node, pod);
  return blocking.every(({ key }) => PASSING.test(key)) ? blocking[0]?.key : undefined;
}

export function blockingTaints(node: Node, pod: Pod): V1Taint[] {
  return (node.spec?.taints ?? []).filter(
    (taint) => taint.effect !== 'PreferNoSchedule' && !pod.spec?.tolerations?.some((each) => tolerates(each, taint)),
  );
}

export function tolerates({ key, operator, value = '', effect }: V1Toleration, taint: V1Taint): boolean {
  if ((effect && effect !== taint.effect) || (key && key !== taint.key)) return false;
  return operator === 'Exists' || value === (taint.value ?? '');
}
