// Explains what blocks an object, using its finalizers, its conditions and its last warning event.

import { SlipwayError } from '../engine/errors.ts';
import type { Kube } from './client.ts';
import {
  API_SERVICES,
  CLAIMS,
  type Condition,
  condition,
  describe,
  EVENTS,
  isTrue,
  type KubeObject,
  NAMESPACES,
  NODES,
  type Node,
  PODS,
  type Pod,
  type Resource,
  type Selection,
} from './objects.ts';
import { lastWarning } from './pod-trouble.ts';

const NAMED = 3;
/** These conditions report a problem when they are True. Any other condition reports a problem when it is not True. */
const BAD_WHEN_TRUE = /Fail|Error|Remaining|Unavailable|Degraded|Stalled|Terminating|Disruption|Suspended/;
/** These conditions say nothing about an object's health. */
const NEUTRAL = /^(EtcdIsVoter|Reconciling|Issuing|Paused)$/;

/** Ignores errors, so that an explanation can be built from whatever can still be read. */
const orNothing = <T>(answer: Promise<T>): Promise<T | undefined> => answer.catch(() => undefined);

function badConditions(object: KubeObject): Condition[] {
  const all = (object.status as { conditions?: Condition[] } | undefined)?.conditions ?? [];
  // Node problem detectors add many more conditions, such as KernelDeadlock.
  const isBadWhenTrue = (type: string): boolean =>
    object.kind === NODES.kind ? !type.endsWith('Ready') : BAD_WHEN_TRUE.test(type);
  return all.filter(({ type, status }) => !NEUTRAL.test(type) && isBadWhenTrue(type) === (status === 'True'));
}

const textOfCondition = ({ type, status, reason, message }: Condition): string =>
  `${type} is ${status}${message || reason ? ` (${message || reason})` : ''}`;

/** Describes a Node, for waits that read it with kubectl instead of the API client. */
export function nodeState(node: Node | undefined): string {
  if (!node) return 'Its Node could not be read';
  const { finalizers = [], deletionTimestamp } = node.metadata;
  const held = deletionTimestamp ? finalizers.map((name) => `it waits for the finalizer ${name}`) : [];
  const runs = `${describe(node)} runs ${node.status?.nodeInfo?.kubeletVersion}`;
  return [runs, ...held, ...badConditions(node).map(textOfCondition)].join('; ');
}

/** Returns one line, or undefined if Kubernetes reports no problem with the object. */
export async function explainBlockers(kube: Kube, object: KubeObject): Promise<string | undefined> {
  const { deletionTimestamp, finalizers = [] } = object.metadata;
  const [behind, warning] = await Promise.all([
    orNothing(causesBehind(kube, object)),
    orNothing(lastWarning(kube, object)),
  ]);
  const held = finalizers.length > 0 ? `, and waits for the finalizer ${finalizers.join(', ')}` : '';
  const parts = [
    deletionTimestamp && `it is being deleted${held}`,
    ...badConditions(object).map(textOfCondition),
    ...(behind ?? []),
    warning && `last warning: ${warning}`,
  ].filter(Boolean);
  return parts.length > 0 ? `${describe(object)}: ${parts.join('; ')}` : undefined;
}

/** Finds causes that are in a different object from the one that shows the symptom. */
async function causesBehind(kube: Kube, object: KubeObject): Promise<string[]> {
  const { name, namespace, deletionTimestamp } = object.metadata;
  if (object.kind === NAMESPACES.kind && isTrue(object, DISCOVERY_FAILED))
    return (await unavailableApis(kube)).map(({ text }) => text);
  if (object.kind === CLAIMS.kind && deletionTimestamp) {
    const usesIt = ({ spec }: Pod) => spec?.volumes?.some((each) => each.persistentVolumeClaim?.claimName === name);
    return (await kube.list(PODS, { namespace })).filter(usesIt).map((pod) => `${describe(pod)} uses it`);
  }
  const nodeName = object.kind === PODS.kind && (object as Pod).spec?.nodeName;
  const node = nodeName && (await kube.get(NODES, nodeName));
  return node ? badConditions(node).map((each) => `on its node ${nodeName}, ${textOfCondition(each)}`) : [];
}

/** Describes the state of these objects when a wait for them timed out. */
export async function explainWait(
  kube: Kube,
  resource: Resource<unknown>,
  { namespace, labels, fields }: Selection,
  objects: KubeObject[],
): Promise<string> {
  if (objects.length > 0) {
    const isSuspect = (each: KubeObject): boolean => !!each.metadata.deletionTimestamp || !!badConditions(each)[0];
    const suspects = objects.filter(isSuspect);
    const named = (suspects.length > 0 ? suspects : objects).slice(0, NAMED);
    const lines = (await Promise.all(named.map((object) => explainBlockers(kube, object)))).filter(Boolean);
    return lines.join('\n') || `Kubernetes reports no problem with ${named.map(describe).join(', ')}`;
  }
  const which = [labels, fields].filter(Boolean).join(',');
  const absent = `There is no ${resource.kind}${which && ` with ${which}`}${namespace ? ` in ${namespace}` : ''}`;
  // The warning event is on the controller that failed to create the object.
  const refusals = namespace && (await orNothing(kube.list(EVENTS, { namespace, fields: 'reason=FailedCreate' })));
  const last = refusals ? refusals.at(-1) : undefined;
  return last ? `${absent}. ${last.involvedObject.kind} ${last.involvedObject.name}: ${last.message}` : absent;
}

interface UnavailableApi {
  name: string;
  text: string;
  /** The Service of the APIService does not exist, so the API is not just starting. */
  isOrphan: boolean;
}

/** While an aggregated API is unavailable, Kubernetes cannot finish deleting any namespace. */
export async function unavailableApis(kube: Kube): Promise<UnavailableApi[]> {
  return (await kube.list(API_SERVICES)).flatMap((api) => {
    const available = condition(api, 'Available');
    if (available?.status !== 'False') return [];
    const text = `${describe(api)} is not available (${available.message})`;
    return { name: api.metadata.name, text, isOrphan: available.reason === 'ServiceNotFound' };
  });
}

export function fixForApis(apis: UnavailableApi[]): string {
  const names = apis.map(({ name }) => name).join(' ');
  return `Start the server of that API or, if it was removed permanently, run \`kubectl delete apiservice ${names}\``;
}

const DISCOVERY_FAILED = 'NamespaceDeletionDiscoveryFailure';
/** This is long enough for a running controller to remove its finalizer. */
const FINALIZER_PATIENCE_MS = 30_000;
/** This is long enough for an API server or a webhook to restart. */
const FAILURE_PATIENCE_MS = 60_000;
/** While pods stop, Kubernetes reports them as a failure, and finalizers may wait for them. */
const PODS_PATIENCE_MS = 120_000;
/** The finalizers of Kubernetes itself and of cloud providers, which can take minutes to delete a load balancer. */
const SLOW_FINALIZER = /(kubernetes|k8s|gke)\.io\/|k8s\.aws\/|^foregroundDeletion$/;

/**
 * Returns an error if a namespace has been Terminating for `waitedMs` and will not finish without help. With
 * `orFinalizers`, a third-party finalizer also counts as stuck.
 */
export async function stuckNamespace(
  kube: Kube,
  namespace: KubeObject,
  waitedMs: number,
  { orFinalizers = false } = {},
): Promise<SlipwayError | undefined> {
  const found = isTrue(namespace, DISCOVERY_FAILED) ? await orNothing(unavailableApis(kube)) : undefined;
  const apis = found ?? [];
  // The condition remains after its cause is fixed until Kubernetes retries, which may take a minute.
  const bad = badConditions(namespace).filter(({ type }) => type !== DISCOVERY_FAILED || found?.length !== 0);
  const hasPods = /\bpods\. has/.test(condition(namespace, 'NamespaceContentRemaining')?.message ?? '');
  const overdueMs = waitedMs - (hasPods ? PODS_PATIENCE_MS : 0);
  const remaining = bad.find(({ type }) => type === 'NamespaceFinalizersRemaining')?.message ?? '';
  const finalizers = [...remaining.matchAll(/(\S+) in \d+ resource/g)].map(([, name = '']) => name);
  const isHeld = [...finalizers, ...(namespace.metadata.finalizers ?? [])].some((name) => !SLOW_FINALIZER.test(name));
  const isStuck =
    apis.some(({ isOrphan }) => isOrphan) ||
    (overdueMs > FAILURE_PATIENCE_MS && bad.some(({ type }) => type.endsWith('Failure'))) ||
    (overdueMs > FINALIZER_PATIENCE_MS && orFinalizers && isHeld);
  if (!isStuck) return undefined;
  const advice = apis.length > 0 ? fixForApis(apis) : 'Start or remove the controller or webhook that is named above';
  return new SlipwayError(
    'namespace-stuck',
    `Kubernetes cannot finish deleting the namespace ${namespace.metadata.name}.`,
    {
      evidence: await explainBlockers(kube, namespace),
      fix: `${advice}, then run the same command.`,
    },
  );
}
