import { createInterface } from 'node:readline';
import { setTimeout as delay } from 'node:timers/promises';
import { messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { type Kube, resourceOf } from './client.ts';
import type { KubeObject, Resource, Selection } from './objects.ts';

const RELIST_PAUSE_MS = 250;

interface WaitOptions {
  /** Ask again this often though nothing changed, for answers that depend on more than the objects. */
  recheckMs?: number;
}

type Decision<R> = R | undefined | false;

/** Watches some objects until `decide` gives an answer or throws. The client's signal ends the wait. */
export async function waitFor<T extends KubeObject, R>(
  kube: Kube,
  resource: Resource<T>,
  selection: Selection,
  decide: (objects: T[]) => Decision<R> | Promise<Decision<R>>,
  { recheckMs }: WaitOptions = {},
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

/** The same for one object, which `decide` sees as undefined while it does not exist. */
export function waitForObject<T extends KubeObject, R>(
  kube: Kube,
  resource: Resource<T>,
  { name, namespace }: { name: string; namespace?: string },
  decide: (object: T | undefined) => Decision<R> | Promise<Decision<R>>,
  options?: WaitOptions,
): Promise<R> {
  return waitFor(kube, resource, { namespace, fields: `metadata.name=${name}` }, ([object]) => decide(object), options);
}

export async function waitUntilGone(kube: Kube, object: KubeObject): Promise<void> {
  const { uid } = object.metadata;
  const isGone = (live: KubeObject | undefined): boolean => !live || (!!uid && live.metadata.uid !== uid);
  await waitForObject(kube, resourceOf(object), object.metadata, isGone);
}

/** Ends, without throwing, when the watch does: the list that follows reports any real fault. */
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
