import { createHash } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import pLimit from 'p-limit';
import { type Kube, unlessStatus } from './client.ts';
import { CRDS, isTrue, type KubeObject, NAMESPACES, OURS } from './objects.ts';
import { waitForObject, waitUntilGone } from './watch.ts';

/**
 * This annotation stores the digest of the applied object. It reveals a removed field, which a comparison with the live
 * object cannot.
 */
const APPLIED = 'slipway/applied';
const CONCURRENCY = 16;
const WORKLOADS = ['Deployment', 'StatefulSet', 'DaemonSet', 'ReplicaSet', 'Job', 'CronJob', 'Pod'];

export function digestOf(value: unknown): string {
  return createHash('sha256').update(JSON.stringify(value)).digest('hex').slice(0, 20);
}

/** Runs `work` on every item, with limited concurrency. */
export function mapConcurrent<T, R>(items: readonly T[], work: (item: T) => Promise<R>): Promise<R[]> {
  return pLimit(CONCURRENCY).map(items, work);
}

/**
 * Returns the objects that are missing, were last applied with different content, or have drifted. This changes
 * nothing.
 */
export async function outOfDate(kube: Kube, objects: KubeObject[]): Promise<KubeObject[]> {
  const current = await mapConcurrent(objects, async (object) => isCurrent(kube, object, await kube.read(object)));
  return objects.filter((_, index) => !current[index]);
}

export async function isCurrent(kube: Kube, object: KubeObject, live: KubeObject | undefined): Promise<boolean> {
  if (!live || live.metadata.deletionTimestamp || live.metadata.annotations?.[APPLIED] !== digestOf(object))
    return false;
  if (holds(live, object)) return true;
  // The API server may have only normalized a value, such as 0.5 to 500m, so a dry run decides.
  const wouldBe = await kube.apply(stamped(object), { dryRun: true }).catch(() => undefined);
  return !!wouldBe && isDeepStrictEqual(withoutBookkeeping(wouldBe), withoutBookkeeping(live));
}

/**
 * Uses server-side apply: first CRDs and namespaces, then the objects that pods need, then the rest. Returns the live
 * objects.
 */
export async function applyAll(kube: Kube, objects: KubeObject[]): Promise<KubeObject[]> {
  const applyOne = async (object: KubeObject): Promise<KubeObject> => {
    const live = await kube.apply(stamped(object));
    if (live.kind === CRDS.kind) await waitForObject(kube, CRDS, live.metadata, (crd) => isTrue(crd, 'Established'));
    return live;
  };
  const applied: KubeObject[] = [];
  for (const wave of waves(objects)) applied.push(...(await mapConcurrent(wave, applyOne)));
  return applied;
}

/** Deletes in the reverse order of `applyAll`, and waits until every object no longer exists. */
export async function removeAll(kube: Kube, objects: KubeObject[]): Promise<void> {
  for (const wave of waves(objects).reverse()) {
    await mapConcurrent(wave, async (object) => {
      await kube.remove(object);
      await waitUntilGone(kube, object);
    });
  }
}

/**
 * Creates the namespace if it does not exist. Only a namespace that Slipway created gets the label that allows its
 * removal.
 */
export async function ensureNamespace(kube: Kube, name: string, labels: Record<string, string> = {}): Promise<void> {
  const live = await kube.get(NAMESPACES, name);
  if (live && !live.metadata.deletionTimestamp) return;
  if (live) await waitUntilGone(kube, live, { orFinalizers: true });
  const namespace = { ...NAMESPACES, metadata: { name, labels: { ...labels, ...OURS } } };
  await unlessStatus(409, kube.create(namespace));
}

function stamped(object: KubeObject): KubeObject {
  const annotations = { ...object.metadata.annotations, [APPLIED]: digestOf(object) };
  return { ...object, metadata: { ...object.metadata, annotations } };
}

function waves(objects: KubeObject[]): KubeObject[][] {
  const waveOf = ({ kind }: KubeObject): number => {
    if (kind === CRDS.kind || kind === NAMESPACES.kind) return 0;
    // A webhook rejects every request that it matches until its pods are running, so it is applied last.
    if (kind.endsWith('WebhookConfiguration')) return 3;
    return WORKLOADS.includes(kind) ? 2 : 1;
  };
  return [0, 1, 2, 3].map((wave) => objects.filter((object) => waveOf(object) === wave));
}

/** Whether `live` has every value that `wanted` has. */
function holds(live: unknown, wanted: unknown): boolean {
  if (wanted === undefined) return true;
  if (typeof wanted !== 'object' || wanted === null) return live === wanted;
  if (typeof live !== 'object' || live === null) return false;
  if (Array.isArray(wanted) && wanted.length !== (live as unknown[]).length) return false;
  return Object.entries(wanted).every(([key, value]) => holds((live as Record<string, unknown>)[key], value));
}

function withoutBookkeeping({ metadata, status: _status, ...fields }: KubeObject): unknown {
  return { ...fields, labels: metadata.labels, annotations: metadata.annotations };
}

/** Returns the live version of each object that exists. */
export async function readAll(kube: Kube, objects: KubeObject[]): Promise<KubeObject[]> {
  return (await mapConcurrent(objects, (object) => kube.read(object))).flatMap((live) => live ?? []);
}
