import { imagesIn } from '../apps/framework/manifest.ts';
import { isMap } from '../engine/values.ts';
import { nameOnNode } from '../host/image-name.ts';
import type { KubeObject } from '../kube/objects.ts';
import { CRDS } from '../kube/resources.ts';

const NAMES_AN_IMAGE = /image|reloader/i;
/** Prometheus' operator is told of Thanos, which runs only where a resource asks for it. */
const ONLY_A_DEFAULT = /default-base-image/;
const WITH_TAG_OR_DIGEST = /^[a-z0-9][\w.-]*(:\d+)?(\/[\w.-]+)+(:[\w.-]+|(:[\w.-]+)?@sha256:[0-9a-f]{64})$/;

/** Those of pods and custom resources, and those that an operator is told to start by a flag or a variable. */
export function imagesNeededBy(objects: KubeObject[]): string[] {
  const told = optionsIn(objects.filter(({ kind }) => kind !== CRDS.kind).map(({ spec }) => spec))
    .filter(
      ([name, value]) => NAMES_AN_IMAGE.test(name) && !ONLY_A_DEFAULT.test(name) && WITH_TAG_OR_DIGEST.test(value),
    )
    .map(([, value]) => value);
  return [...new Set([...imagesIn(objects), ...told].filter(Boolean).map(nameOnNode))].sort();
}

function optionsIn(value: unknown): [name: string, value: string][] {
  if (Array.isArray(value)) return value.flatMap(optionsIn);
  if (!isMap(value)) return [];
  const words = [value.command, value.args].flat().flatMap((word) => (typeof word === 'string' ? word.split('=') : []));
  const flags = words.flatMap((word, index): [string, string][] =>
    word.startsWith('-') ? [[word, words[index + 1] ?? '']] : [],
  );
  const variables = [value.env].flat().filter(isMap);
  return [
    ...flags,
    ...variables.map((each): [string, string] => [String(each.name), String(each.value)]),
    ...optionsIn(Object.values(value)),
  ];
}
