import { applyAll, mapConcurrent, removeAll } from '../../src/kube/apply.ts';
import { describe, NAMESPACES, named } from '../../src/kube/objects.ts';

/** Offers each object as a strict dry run. The CRDs and namespaces that those need are made, and removed again. */
export async function refusals(kube, objects) {
  const unique = [...new Map(objects.map((object) => [JSON.stringify(object), object])).values()];
  const namespaces = [...new Set(unique.map(({ metadata }) => metadata.namespace))].map((name) =>
    named(NAMESPACES, name),
  );
  const missing = [];
  for (const object of [...namespaces, ...unique.filter(({ kind }) => kind === 'CustomResourceDefinition')]) {
    if (!(await kube.read(object))) missing.push(object);
    // Objects would be judged by the cluster's own version of it, and not by the chart's.
    else if (object.kind !== NAMESPACES.kind)
      return { refused: [`it has ${describe(object)} already; use an empty cluster`] };
  }
  try {
    await applyAll(kube, missing);
    const answers = await mapConcurrent(unique, (object) =>
      kube.apply(object, { dryRun: true }).then(
        () => [],
        (error) => [`${describe(object)}: ${error.evidence ?? error.message}`],
      ),
    );
    return { offered: unique.length, refused: answers.flat() };
  } finally {
    await removeAll(kube, missing);
  }
}
