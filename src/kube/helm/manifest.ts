import { valueAt } from '../../engine/values.ts';
import { readKubeYaml } from '../../engine/yaml.ts';
import { mapConcurrent } from '../apply.ts';
import type { Kube } from '../client.ts';
import { describe, type KubeObject } from '../objects.ts';
import { isWorkload } from '../rollout.ts';

export function parseManifest(text: string): KubeObject[] {
  return objectsIn(readKubeYaml(text));
}

/**
 * The same for objects that are only looked up and never applied. Bun's parser is many times faster, but it reads
 * YAML 1.2, so a bare `yes` or `0600` has another value. Names and images are the same in both versions.
 */
export function skimManifest(text: string): KubeObject[] {
  try {
    return objectsIn([Bun.YAML.parse(text)].flat());
  } catch {
    return parseManifest(text);
  }
}

function objectsIn(documents: unknown[]): KubeObject[] {
  return (documents as (KubeObject | null)[])
    .flatMap((object) => (object?.kind === 'List' ? ((object.items ?? []) as KubeObject[]) : [object]))
    .filter((object): object is KubeObject => !!object?.kind && !!object.metadata?.name);
}

/** The objects from a chart's `crds` directories, which Helm itself installs once and never upgrades. */
export function crdsIn(rendered: string): KubeObject[] {
  return rendered
    .split(/^(?=# Source: )/m)
    .filter((file) => /^# Source: (?!.*\/templates\/)(.*\/)?crds\//.test(file))
    .flatMap(parseManifest);
}

/** Sets this namespace on objects that have none. The API server ignores it for cluster-scoped kinds. */
export function inNamespace(objects: KubeObject[], namespace: string): KubeObject[] {
  return objects.map((object) => ({
    ...object,
    metadata: { ...object.metadata, namespace: object.metadata.namespace || namespace },
  }));
}

/**
 * Lists how the cluster differs from a release's objects: an object was deleted, or a workload was scaled to 0 or has
 * another image. Other fields are not compared, because controllers and autoscalers are allowed to change them.
 */
export async function findDrift(kube: Kube, objects: KubeObject[]): Promise<string[]> {
  // A finished Job may delete itself.
  const lasting = objects.filter(({ kind }) => kind !== 'Job');
  return (await mapConcurrent(lasting, async (object) => describeDrift(object, await kube.read(object)))).flat();
}

function describeDrift(wanted: KubeObject, live: KubeObject | undefined): string[] {
  if (!live) return [`${describe(wanted)} was deleted`];
  if (!isWorkload(wanted)) return [];
  const isStopped = valueAt(live, 'spec', 'replicas') === 0 && Number(valueAt(wanted, 'spec', 'replicas')) > 0;
  const changed = containersOf(live).filter(({ name, image }) =>
    containersOf(wanted).some((each) => each.name === name && each.image !== image),
  );
  return [
    ...(isStopped ? [`${describe(live)} was scaled to 0`] : []),
    ...changed.map(({ image }) => `${describe(live)} was changed to the image ${image}`),
  ];
}

function containersOf(workload: KubeObject): { name: string; image?: string }[] {
  return (valueAt(workload, 'spec', 'template', 'spec', 'containers') ?? []) as { name: string; image?: string }[];
}
