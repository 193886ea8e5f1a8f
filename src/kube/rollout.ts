import { SlipwayError, withEvidence } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { type Kube, resourceOf } from './client.ts';
import {
  condition,
  describe,
  isTrue,
  type KubeObject,
  NODES,
  PODS,
  type Pod,
  REPLICA_SETS,
  selector,
} from './objects.ts';
import { lastWarning, troubleWatcher } from './pod-trouble.ts';
import { waitForObject } from './watch.ts';
import { WorkloadWatcher } from './workload-trouble.ts';

const KINDS = ['apps/v1/Deployment', 'apps/v1/StatefulSet', 'apps/v1/DaemonSet', 'batch/v1/Job'];
const RECHECK_MS = 1_000;
const REVISION = 'deployment.kubernetes.io/revision';

/** The fields in which the four workload kinds report their rollout progress. */
interface Workload extends KubeObject {
  spec?: {
    replicas?: number;
    selector?: { matchLabels?: Record<string, string> };
    updateStrategy?: { type?: string; rollingUpdate?: { partition?: number } };
  };
  status?: {
    observedGeneration?: number;
    replicas?: number;
    readyReplicas?: number;
    updatedReplicas?: number;
    updateRevision?: string;
    desiredNumberScheduled?: number;
    updatedNumberScheduled?: number;
    numberReady?: number;
  };
}

export function isWorkload({ apiVersion, kind }: KubeObject): boolean {
  return KINDS.includes(`${apiVersion}/${kind}`);
}

/** Waits until every workload among the objects has rolled out. It fails as soon as one rollout cannot succeed. */
export async function waitForWorkloads(kube: Kube, objects: KubeObject[], activity: Activity): Promise<void> {
  const finished = new AbortController();
  const waiting = kube.until(AbortSignal.any([activity.signal, finished.signal]));
  const watchers = createWatchers(waiting);
  const blockers = new Map<KubeObject, RolloutBlocker>();
  const show = (): void => {
    const all = [...blockers.values()];
    const worst = all.find(({ cause }) => cause) ?? all[0];
    if (worst) activity.progress(textOf(worst));
  };
  const waitForOne = async (object: KubeObject): Promise<void> => {
    const decide = async (live: KubeObject | undefined): Promise<boolean> => {
      if (live?.kind === 'Job' && isTrue(live, 'Failed')) throw jobFailed(live);
      const blocker = await findBlocker(waiting, object, live, watchers);
      if (blocker) blockers.set(object, blocker);
      else blockers.delete(object);
      show();
      return !blocker;
    };
    await waitForObject(waiting, resourceOf(object), object.metadata, decide, { recheckMs: RECHECK_MS });
  };
  try {
    await Promise.all(objects.filter(isWorkload).map(waitForOne));
  } finally {
    finished.abort();
  }
}

/** One line for each workload among the objects that is missing or not ready, with the cause where it is known. */
export async function unreadyWorkloads(kube: Kube, objects: KubeObject[]): Promise<string[]> {
  const { pods, workloads } = createWatchers(kube);
  const tell = (pod: Pod): Promise<string | undefined> =>
    pods(pod).catch((error) => {
      if (error instanceof SlipwayError) return withEvidence(error);
      throw error;
    });
  const blockers = await Promise.all(
    objects
      .filter(isWorkload)
      .map(async (object) => findBlocker(kube, object, await kube.read(object), { pods: tell, workloads })),
  );
  return blockers.flatMap((blocker) => (blocker ? [textOf(blocker)] : []));
}

/**
 * Returns a function that says what blocks a Job that another process waits for, and that throws if the Job cannot
 * succeed.
 */
export function jobWatcher(kube: Kube): (job: KubeObject) => Promise<string | undefined> {
  const watchers = createWatchers(kube);
  return async (job) => {
    const blocker = await findBlocker(kube, job, job, watchers);
    return blocker && textOf(blocker);
  };
}

/** A StatefulSet never replaces a pod that is not ready, even after its template was fixed. */
export async function replaceStuckPods(kube: Kube, objects: KubeObject[]): Promise<void> {
  for (const object of objects.filter((each) => isWorkload(each) && each.kind === 'StatefulSet')) {
    const live = await waitForObject(kube, resourceOf(object), object.metadata, (set) => set && isObserved(set) && set);
    const current = new Set((await currentPods(kube, live)).map(({ metadata }) => metadata.uid));
    for (const pod of await listOwnedPods(kube, live)) {
      if (!current.has(pod.metadata.uid) && !isTrue(pod, 'Ready')) await kube.remove(pod);
    }
  }
}

interface RolloutBlocker {
  state: string;
  cause?: string;
}

const textOf = ({ state, cause }: RolloutBlocker): string => (cause ? `${state}: ${cause}` : state);

interface Watchers {
  pods(pod: Pod): Promise<string | undefined>;
  workloads: WorkloadWatcher;
}

const createWatchers = (kube: Kube): Watchers => ({ pods: troubleWatcher(kube), workloads: new WorkloadWatcher(kube) });

async function findBlocker(
  kube: Kube,
  object: KubeObject,
  live: Workload | undefined,
  watchers: Watchers,
): Promise<RolloutBlocker | undefined> {
  if (!live) return { state: `${describe(object)} does not exist` };
  const shortfall = await describeRollout(kube, live);
  if (!shortfall) return undefined;
  const state = `${describe(live)} ${shortfall}`;
  const pods = await currentPods(kube, live);
  const unready = pods.filter((each) => !isTrue(each, 'Ready'));
  if (unready.length === 0) {
    const cause = condition(live, 'ReplicaFailure')?.message ?? (await lastWarning(kube, live));
    if (cause) await watchers.workloads.judgeRefusal(live, cause, pods.length > 0 || !!live.status?.replicas);
    return { state, cause };
  }
  const causes: (string | undefined)[] = [];
  for (const pod of unready) {
    const trouble = await watchers.pods(pod);
    causes.push((await watchers.workloads.unboundClaim(pod)) ?? trouble ?? (await lastWarning(kube, pod)));
  }
  return { state, cause: causes.find(Boolean) };
}

function isObserved({ metadata, status }: Workload): boolean {
  return (status?.observedGeneration ?? 0) >= (metadata.generation ?? 0);
}

async function describeRollout(kube: Kube, live: Workload): Promise<string | undefined> {
  const { kind, spec = {}, status = {} } = live;
  if (kind === 'Job') return isTrue(live, 'Complete') ? undefined : 'has not finished';
  if (!isObserved(live)) return 'is starting to roll out';

  const daemons = kind === 'DaemonSet';
  const wanted = (daemons ? status.desiredNumberScheduled : spec.replicas) ?? 0;
  const ready = (daemons ? status.numberReady : status.readyReplicas) ?? 0;
  const heldBack = spec.updateStrategy?.type === 'OnDelete' || !!spec.updateStrategy?.rollingUpdate?.partition;
  const updated = heldBack ? wanted : ((daemons ? status.updatedNumberScheduled : status.updatedReplicas) ?? 0);
  const done = Math.min(ready, updated);
  if (done >= wanted) return (status.replicas ?? 0) > wanted ? 'is replacing its pods' : undefined;
  // One dead node must not block every install.
  if (daemons && done > 0 && done + (await countDeadNodes(kube)) >= wanted) return undefined;
  return `has ${done} of ${wanted} pods ready`;
}

async function countDeadNodes(kube: Kube): Promise<number> {
  return (await kube.list(NODES)).filter((node) => condition(node, 'Ready')?.status === 'Unknown').length;
}

export function podSelection({ metadata, spec }: Workload): { namespace?: string; labels: string } {
  return { namespace: metadata.namespace, labels: selector(spec?.selector?.matchLabels ?? {}) };
}

function isOwnedBy(object: KubeObject, owner: KubeObject): boolean {
  return !!object.metadata.ownerReferences?.some(({ uid }) => uid === owner.metadata.uid);
}

async function listOwnedPods(kube: Kube, workload: Workload, owner: KubeObject = workload): Promise<Pod[]> {
  const pods = await kube.list(PODS, podSelection(workload));
  return pods.filter((pod) => isOwnedBy(pod, owner) && !pod.metadata.deletionTimestamp);
}

/** Returns only the pods of the newest template, because the rollout may be the fix for an error in the older pods. */
async function currentPods(kube: Kube, live: Workload): Promise<Pod[]> {
  if (live.kind === 'Job') return listOwnedPods(kube, live);
  if (!isObserved(live)) return [];
  if (live.kind === 'Deployment') {
    const newest = (await kube.list(REPLICA_SETS, podSelection(live))).find(
      (set) => isOwnedBy(set, live) && set.metadata.annotations?.[REVISION] === live.metadata.annotations?.[REVISION],
    );
    return newest ? listOwnedPods(kube, live, newest) : [];
  }
  const [label, wanted] =
    live.kind === 'StatefulSet'
      ? ['controller-revision-hash', live.status?.updateRevision]
      : ['pod-template-generation', live.metadata.annotations?.['deprecated.daemonset.template.generation']];
  return (await listOwnedPods(kube, live)).filter((pod) => pod.metadata.labels?.[label] === wanted);
}

function jobFailed(job: KubeObject): SlipwayError {
  return new SlipwayError('job-failed', `${describe(job)} failed.`, {
    evidence: condition(job, 'Failed')?.message,
    fix: `See \`kubectl -n ${job.metadata.namespace} logs job/${job.metadata.name}\`.`,
  });
}
