import { valueAt } from '../../engine/values.ts';
import { mapConcurrent } from '../apply.ts';
import type { Kube } from '../client.ts';
import { describe, type KubeObject } from '../objects.ts';
import { isWorkload } from '../rollout.ts';

/**
 * How the cluster departs from a release's objects: one is gone, or a workload was stopped or given another image.
 * Other fields are not compared, since controllers and autoscalers rightly change them.
 */
export async function driftOf(kube: Kube, objects: KubeObject[]): Promise<string[]> {
  // A finished Job may delete itself.
  const lasting = objects.filter(({ kind }) => kind !== 'Job');
  return (await mapConcurrent(lasting, async (object) => departures(object, await kube.read(object)))).flat();
}

function departures(wanted: KubeObject, live: KubeObject | undefined): string[] {
  if (!live) return [`${describe(wanted)} was deleted`];
  if (!isWorkload(wanted)) return [];
  const isStopped = valueAt(live, 'spec', 'replicas') === 0 && Number(valueAt(wanted, 'spec', 'replicas')) > 0;
  const changed = containersOf(live).filter(({ name, image }) =>
    containersOf(wanted).some((each) => each.name === name && each.image !== image),
  );
  return [
    ...(isStopped ? [`${describe(live)} was scaled to 0`] : []),
    ...changed.map(({ image }) => `${describe(live)} was given the image ${image}`),
  ];
}

function containersOf(workload: KubeObject): { name: string; image?: string }[] {
  return (valueAt(workload, 'spec', 'template', 'spec', 'containers') ?? []) as { name: string; image?: string }[];
}
