import { isDeepStrictEqual } from 'node:util';
import { isMap } from '../engine/values.ts';
import type { KubeObject } from './objects.ts';
import { CRDS } from './resources.ts';

export const CONTAINER_LISTS = ['containers', 'initContainers'];

/** The same objects, with pods that start from the image that their node holds and ask no registry about it. */
export function withoutPulls(objects: KubeObject[]): KubeObject[] {
  return objects.map((object) =>
    object.spec && object.kind !== CRDS.kind ? ({ ...object, spec: settled(object.spec) } as KubeObject) : object,
  );
}

export function alwaysPulls(objects: KubeObject[]): boolean {
  return !isDeepStrictEqual(withoutPulls(objects), objects);
}

function settled(value: unknown, isContainer = false): unknown {
  if (Array.isArray(value)) return value.map((each) => settled(each, isContainer));
  if (!isMap(value)) return value;
  const { image, imagePullPolicy } = value;
  // Kubernetes takes no policy for Always when the tag is `latest` or left out.
  const isMoving = isContainer && typeof image === 'string' && !/@|:(?!latest$)[^/]+$/.test(image);
  return {
    ...Object.fromEntries(
      Object.entries(value).map(([key, each]) => [key, settled(each, CONTAINER_LISTS.includes(key))]),
    ),
    ...((imagePullPolicy ? imagePullPolicy === 'Always' : isMoving) && { imagePullPolicy: 'IfNotPresent' }),
  };
}
