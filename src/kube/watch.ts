import { createInterface } from 'node:readline';
import { setTimeout as delay } from 'node:timers/promises';
import { explained } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { explainWait, stuckNamespace } from './blockers.ts';
import { type Kube, resourceOf } from './client.ts';
import { type KubeObject, NAMESPACES, type Resource, type Selection } from './objects.ts';

const RELIST_PAUSE_MS = 250;
const NAMESPACE_RECHECK_MS = 2_000;

interface WaitOptions {
  /** Calls `decide` at this interval even without a change, for decisions that depend on more than the objects. */
  recheckMs?: number;
}

type Decision<R> = R | undefined | false;

/**
 * Watches objects until `decide` returns a result or throws. The client's signal aborts the wait, which can then
 * explain what blocked it.
 */
export function waitFor<T extends KubeObject, R>(
  kube: Kube,
  resource: Resource<T>,
  selection: Selection,
  decide: (objects: T[]) => Decision<R> | Promise<Decision<R>>,
  options: WaitOptions = {},
): Promise<R> {
  let last: T[] | undefined;
  const noting: typeof decide = (objects) => {
    last = objects;
    return decide(objects);
  };
  return explained(watch(kube, resource, selection, noting, options), kube.signal, (signal) =>
    last ? explainWait(kube.until(signal), resource, selection, last) : `The API did not list ${resource.kind} objects`,
  );
}

async function watch<T extends KubeObject, R>(
  kube: Kube,
  resource: Resource<T>,
  selection: Selection,
  decide: (objects: T[]) => Decision<R> | Promise<Decision<R>>,
  { recheckMs }: WaitOptions,
): Promise<R> {
  const finished = new AbortController();
  const watching = kube.until(kube.signal ? AbortSignal.any([kube.signal, finished.signal]) : finished.signal);
  try {
    for (;;) {
      const { items, version } = await kube.snapshot(resource, selection);
      const objects = new Map(items.map((item) => [item.metadata.uid, item]));
      let change = Promise.withResolvers<void>();
      let following = false;
      let ended = false;
      do {
        const answer = await decide([...objects.values()]);
        if (answer !== undefined && answer !== false) return answer;
        if (!following) {
          following = true;
          void follow(watching, resource, selection, version, (type, object) => {
            if (type === 'DELETED') objects.delete(object.metadata.uid);
            else objects.set(object.metadata.uid, object);
            change.resolve();
          }).then(() => {
            ended = true;
            change.resolve();
          });
        }
        const timer = recheckMs ? setTimeout(change.resolve, recheckMs) : undefined;
        if (!ended) await change.promise;
        clearTimeout(timer);
        change = Promise.withResolvers<void>();
      } while (!ended);
      await delay(RELIST_PAUSE_MS, undefined, { signal: kube.signal });
    }
  } finally {
    finished.abort();
  }
}

/** Like `waitFor`, for one object. `decide` gets undefined while the object does not exist. */
export function waitForObject<T extends KubeObject, R>(
  kube: Kube,
  resource: Resource<T>,
  { name, namespace }: { name: string; namespace?: string },
  decide: (object: T | undefined) => Decision<R> | Promise<Decision<R>>,
  options?: WaitOptions,
): Promise<R> {
  return waitFor(kube, resource, { namespace, fields: `metadata.name=${name}` }, ([object]) => decide(object), options);
}

/** Throws for a namespace that is stuck in Terminating. See `stuckNamespace` for the options. */
export async function waitUntilGone(
  kube: Kube,
  object: KubeObject,
  options?: { orFinalizers: boolean },
): Promise<void> {
  const { uid } = object.metadata;
  const isNamespace = object.kind === NAMESPACES.kind;
  const started = Date.now();
  const isGone = async (live: KubeObject | undefined): Promise<boolean> => {
    if (!live || (uid && live.metadata.uid !== uid)) return true;
    const stuck = isNamespace && (await stuckNamespace(kube, live, Date.now() - started, options));
    if (stuck) throw stuck;
    return false;
  };
  const recheckMs = isNamespace ? NAMESPACE_RECHECK_MS : undefined;
  await waitForObject(kube, resourceOf(object), object.metadata, isGone, { recheckMs });
}

/** Returns without throwing when the watch ends. The next list request reports any real error. */
async function follow<T>(
  kube: Kube,
  resource: Resource<T>,
  { namespace, labels, fields }: Selection,
  resourceVersion: string | undefined,
  onEvent: (type: string, object: T) => void,
): Promise<void> {
  try {
    const path = await kube.pathOf(resource, namespace);
    if (!path) return;
    const query = { watch: 'true', resourceVersion, labelSelector: labels, fieldSelector: fields };
    const body = await kube.connection.send({ path, query, signal: kube.signal, noRetry: true });
    for await (const line of createInterface(body)) {
      const { type, object } = JSON.parse(line) as { type: string; object: T };
      if (type === 'ERROR') return void body.destroy();
      onEvent(type, object);
    }
  } catch (error) {
    if (!kube.signal?.aborted) log(`watch of ${resource.kind} ended: ${messageOf(error)}`);
  }
}
