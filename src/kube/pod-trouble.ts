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

/** Long enough for the scheduler and the kubelet to try again, and for an autoscaler to speak up. */
const PATIENCE_MS = 12_000;
/** An autoscaler looks only now and then, and may be set to let a pod wait first. */
const AUTOSCALER_PATIENCE_MS = 90_000;
/** What a kubelet says of a disk or an API server that is slow, and gets over by itself. */
const SLOW = /deadline exceeded|timed out waiting|failed to reserve container name/;
const AWAITS_VOLUME = /PersistentVolumeClaim/i;
const NODES_EVERY_MS = 2_000;
const PULL_FAULTS = ['ErrImagePull', 'ImagePullBackOff', 'InvalidImageName', 'ErrImageNeverPull'];
const PULL_REFUSED = /not found|unknown|denied|unauthorized|forbidden|invalid|x509|no match for platform/i;
const PULL_LIMITED = /toomanyrequests|429 Too Many Requests|rate limit/i;

/** Why a pod is not running. `patienceMs` is how long it may be so before waiting is pointless. */
export interface Trouble {
  text: string;
  patienceMs: number;
  error: SlipwayError;
}

export function troubleOf(pod: Pod): Trouble | undefined {
  const name = `${pod.metadata.namespace}/${pod.metadata.name}`;
  const scheduled = condition(pod, 'PodScheduled');
  if (scheduled?.reason === 'Unschedulable') {
    const fix = 'Make room on a node, or lift its cordon or taint, then run the same command.';
    const patienceMs = AWAITS_VOLUME.test(scheduled.message ?? '') ? Number.POSITIVE_INFINITY : PATIENCE_MS;
    return toTrouble('pod-unschedulable', `No node can take pod ${name}`, scheduled.message, fix, patienceMs);
  }
  const containers = [...(pod.status?.initContainerStatuses ?? []), ...(pod.status?.containerStatuses ?? [])];
  for (const { image, state } of containers) {
    const { reason = '', message = '' } = state?.waiting ?? {};
    if (PULL_FAULTS.includes(reason) && PULL_LIMITED.test(message)) {
      const fix = 'Use --registry-mirror, log the nodes in to the registry, or install from an offline bundle.';
      return toTrouble('image-rate-limited', `The registry is limiting pulls of ${image}`, message, fix, 0);
    }
    if (PULL_FAULTS.includes(reason)) {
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

/** Returns a function that says what blocks a pod, and throws once that has lasted too long to be passing. */
export function troubleWatcher(kube: Kube): (pod: Pod) => Promise<string | undefined> {
  const firstSeen = new Map<string, number>();
  const nodes = recentNodes(kube);
  return async (pod) => {
    const trouble = troubleOf(pod);
    if (!trouble) return undefined;
    const key = `${pod.metadata.uid}/${trouble.error.code}`;
    const starting = trouble.error.code === 'pod-unschedulable' && startingNode(await nodes(), pod);
    // The scheduler gets its full time once the node is free.
    if (starting || !firstSeen.has(key)) firstSeen.set(key, Date.now());
    if (starting) return starting;
    const lastedMs = Date.now() - (firstSeen.get(key) ?? 0);
    if (lastedMs < trouble.patienceMs) return trouble.text;
    const hope =
      trouble.error.code === 'pod-unschedulable'
        ? await roomToCome(kube, pod, lastedMs)
        : trouble.error.code === 'image-pull-failed' && trouble.patienceMs > 0 && (await pullUnderWay(kube, pod));
    if (!hope) throw trouble.error;
    return `${hope}. ${trouble.text}`;
  };
}

async function roomToCome(kube: Kube, pod: Pod, lastedMs: number): Promise<string | undefined> {
  if (pod.status?.nominatedNodeName) return `Other pods are making room on ${pod.status.nominatedNodeName}`;
  const reasons = (await listEvents(kube, pod)).map(({ reason }) => reason);
  if (reasons.includes('TriggeredScaleUp') || reasons.includes('Nominated')) return 'A node is being added';
  // The time of a deletion is the end of the pod's grace period. Until then it keeps its share and its host ports.
  const leaving = (await kube.list(PODS, { namespace: pod.metadata.namespace })).find(
    ({ metadata }) => Date.parse(metadata.deletionTimestamp ?? '') + PATIENCE_MS > Date.now(),
  );
  if (leaving) return `Pod ${leaving.metadata.name} is still stopping`;
  const mayScale = lastedMs < AUTOSCALER_PATIENCE_MS && !reasons.includes('NotTriggerScaleUp');
  return mayScale && (await hasAutoscaler(kube)) ? 'The autoscaler may add a node' : undefined;
}

/** Karpenter, which EKS Auto Mode and AKS use too, GKE Autopilot, or Kubernetes' own Cluster Autoscaler. */
export async function hasAutoscaler(kube: Kube): Promise<boolean> {
  const [apis, status] = await Promise.all([
    listApiVersions(kube),
    unlessForbidden(kube.get(CONFIG_MAPS, 'cluster-autoscaler-status', 'kube-system')),
  ]);
  return !!status || apis.some((api) => /^(karpenter\.sh|auto\.gke\.io)\//.test(api));
}

/** A pod's status keeps the last failure for as long as the next pull takes. */
async function pullUnderWay(kube: Kube, pod: Pod): Promise<string | undefined> {
  const last = (await listEvents(kube, pod)).at(-1);
  return last?.reason === 'Pulling' || last?.reason === 'Pulled' ? 'The kubelet is trying again' : undefined;
}

/** The scheduler's message does not name taints, so only the Nodes tell one that will pass from one that stays. */
function startingNode(nodes: Node[] | undefined, pod: Pod): string | undefined {
  if (nodes?.length === 0) return 'No node has registered';
  for (const node of nodes ?? []) {
    const taint = passingTaint(node, pod);
    const ready = condition(node, 'Ready');
    const why = ready?.status !== 'True' && ready?.message ? ` (${ready.message})` : '';
    if (taint) return `The node ${node.metadata.name} still has the taint ${taint}${why}`;
  }
  return undefined;
}

/** The Nodes, read seldom however often they are asked for. Undefined for a user who may not list them. */
function recentNodes(kube: Kube): () => Promise<Node[] | undefined> {
  let last: { at: number; nodes: Promise<Node[] | undefined> } | undefined;
  return () => {
    if (!last || Date.now() - last.at > NODES_EVERY_MS)
      last = { at: Date.now(), nodes: unlessForbidden(kube.list(NODES)) };
    return last.nodes;
  };
}

/** The latest comes last. One that repeats is updated in place, so the API's order does not tell. */
export async function listEvents(
  kube: Kube,
  { kind, metadata }: KubeObject,
  type?: 'Warning',
): Promise<Live<CoreV1Event>[]> {
  // A kubelet gives its Node's name as the UID.
  const about = kind === NODES.kind ? `kind=Node,involvedObject.name=${metadata.name}` : `uid=${metadata.uid}`;
  const fields = `involvedObject.${about}${type ? `,type=${type}` : ''}`;
  const timeOf = ({ series, lastTimestamp, eventTime }: Live<CoreV1Event>): number =>
    Date.parse(String(series?.lastObservedTime ?? lastTimestamp ?? eventTime)) || 0;
  return (await kube.list(EVENTS, { namespace: metadata.namespace, fields })).toSorted((a, b) => timeOf(a) - timeOf(b));
}

/** The newest warning about an object, which is often the only word on what holds it up. */
export async function lastWarning(kube: Kube, object: KubeObject): Promise<string | undefined> {
  return (await listEvents(kube, object, 'Warning')).at(-1)?.message;
}

/** Kubernetes, a cloud controller, or a network or storage driver lifts these once a new node can run pods. */
const PASSING =
  /^node\.kubernetes\.io\/(not-ready|network-unavailable)$|^node\.(cloudprovider\.kubernetes|cluster\.x-k8s)\.io\/uninitialized$|^karpenter\.sh\/unregistered$|\/agent-not-ready$/;

/** The key of a taint that keeps this pod off the node, if all that do so will pass by themselves. */
export function passingTaint(node: Node, pod: Pod): string | undefined {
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
