// What holds an object up, in Kubernetes' own words: its finalizers, its conditions and its last warning.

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
/** These are bad news when they are true. Any other condition is when it is not. */
const BAD_WHEN_TRUE = /Fail|Error|Remaining|Unavailable|Degraded|Stalled|Terminating|Disruption|Suspended/;
/** These say nothing of an object's health either way. */
const NEUTRAL = /^(EtcdIsVoter|Reconciling|Issuing|Paused)$/;

/** The answer, or nothing: an explanation is given with whatever can still be read. */
const orNothing = <T>(answer: Promise<T>): Promise<T | undefined> => answer.catch(() => undefined);

export function badConditions(object: KubeObject): Condition[] {
  const all = (object.status as { conditions?: Condition[] } | undefined)?.conditions ?? [];
  // Problem detectors give a Node many more, such as KernelDeadlock.
  const isBadWhenTrue = (type: string): boolean =>
    object.kind === NODES.kind ? !type.endsWith('Ready') : BAD_WHEN_TRUE.test(type);
  return all.filter(({ type, status }) => !NEUTRAL.test(type) && isBadWhenTrue(type) === (status === 'True'));
}

export const textOfCondition = ({ type, status, reason, message }: Condition): string =>
  `${type} is ${status}${message || reason ? ` (${message || reason})` : ''}`;

/** For the waits that read a Node by other means than the client. */
export function nodeState(node: Node | undefined): string {
  if (!node) return 'Its Node could not be read';
  const { finalizers = [], deletionTimestamp } = node.metadata;
  const held = deletionTimestamp ? finalizers.map((name) => `it waits for the finalizer ${name}`) : [];
  const runs = `${describe(node)} runs ${node.status?.nodeInfo?.kubeletVersion}`;
  return [runs, ...held, ...badConditions(node).map(textOfCondition)].join('; ');
}

/** One line, or nothing for an object of which Kubernetes has nothing bad to say. */
export async function blockersOf(kube: Kube, object: KubeObject): Promise<string | undefined> {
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

/** Where the cause lies in another object than the one that shows it. */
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

/** What a wait for these objects was left with. */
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
    const lines = (await Promise.all(named.map((object) => blockersOf(kube, object)))).filter(Boolean);
    return lines.join('\n') || `Kubernetes reports no fault of ${named.map(describe).join(', ')}`;
  }
  const which = [labels, fields].filter(Boolean).join(',');
  const absent = `There is no ${resource.kind}${which && ` with ${which}`}${namespace ? ` in ${namespace}` : ''}`;
  // What failed to make it has the warning.
  const refusals = namespace && (await orNothing(kube.list(EVENTS, { namespace, fields: 'reason=FailedCreate' })));
  const last = refusals ? refusals.at(-1) : undefined;
  return last ? `${absent}. ${last.involvedObject.kind} ${last.involvedObject.name}: ${last.message}` : absent;
}

interface UnavailableApi {
  name: string;
  text: string;
  /** Its Service does not exist, so it is not merely starting. */
  isOrphan: boolean;
}

/** While an aggregated API is down, Kubernetes finishes deleting no namespace. */
export async function unavailableApis(kube: Kube): Promise<UnavailableApi[]> {
  return (await kube.list(API_SERVICES)).flatMap((api) => {
    const available = condition(api, 'Available');
    if (available?.status !== 'False') return [];
    const text = `${describe(api)} is not available (${available.message})`;
    return { name: api.metadata.name, text, isOrphan: available.reason === 'ServiceNotFound' };
  });
}

export function mendApis(apis: UnavailableApi[]): string {
  const names = apis.map(({ name }) => name).join(' ');
  return `Get that API's server running, or if it is gone for good run \`kubectl delete apiservice ${names}\``;
}

const DISCOVERY_FAILED = 'NamespaceDeletionDiscoveryFailure';
/** Long enough for a controller that is alive to take its finalizer off. */
const FINALIZER_PATIENCE_MS = 30_000;
/** Long enough for an API server or a webhook that is restarting. */
const FAILURE_PATIENCE_MS = 60_000;
/** While pods stop, Kubernetes reports them as a failure, and finalizers may wait for them. */
const PODS_PATIENCE_MS = 120_000;
/** Kubernetes' own, and those of clouds, which take minutes to delete a load balancer. */
const SLOW_FINALIZER = /(kubernetes|k8s|gke)\.io\/|k8s\.aws\/|^foregroundDeletion$/;

/**
 * The error for a namespace that has been Terminating for this long and will not go by itself. With `orFinalizers`,
 * a finalizer that is not Kubernetes' own counts too.
 */
export async function stuckNamespace(
  kube: Kube,
  namespace: KubeObject,
  waitedMs: number,
  { orFinalizers = false } = {},
): Promise<SlipwayError | undefined> {
  const found = isTrue(namespace, DISCOVERY_FAILED) ? await orNothing(unavailableApis(kube)) : undefined;
  const apis = found ?? [];
  // The condition outlasts its cause until Kubernetes tries again, which may take a minute.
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
  const mend = apis.length > 0 ? mendApis(apis) : 'Get the controller or webhook that it names running, or remove it';
  return new SlipwayError(
    'namespace-stuck',
    `Kubernetes cannot finish deleting the namespace ${namespace.metadata.name}.`,
    {
      evidence: await blockersOf(kube, namespace),
      fix: `${mend}, then run the same command.`,
    },
  );
}
