// Finds the images that Kubernetes objects use.

import { isMap, valueAt } from '../engine/values.ts';
import { nameOnNode } from '../host/image-name.ts';
import { parseManifest } from './helm/manifest.ts';
import { CRDS, type KubeObject } from './objects.ts';

/** Every image that the objects name, also in the `image` fields of custom resources. */
export function imagesIn(objects: KubeObject[]): string[] {
  const find = (value: unknown): string[] =>
    Object.entries(typeof value === 'object' ? (value ?? {}) : {}).flatMap(([key, inner]) =>
      key === 'image' && typeof inner === 'string' ? [inner] : find(inner),
    );
  return [...new Set(find(objects.filter(({ kind }) => kind !== CRDS.kind).map(({ spec }) => spec)))];
}

const NAMES_AN_IMAGE = /image|reloader/i;
/** The Prometheus operator has a default Thanos image, which runs only if a custom resource enables Thanos. */
const ONLY_A_DEFAULT = /default-base-image/;
const WITH_TAG_OR_DIGEST = /^[a-z0-9][\w.-]*(:\d+)?(\/[\w.-]+)+(:[\w.-]+|(:[\w.-]+)?@sha256:[0-9a-f]{64})$/;

/**
 * Lists the images of pods and custom resources, and the images that are passed to an operator in a flag or a variable.
 */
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

/** cert-manager runs its solver only to get a certificate. */
const RUNS_LATER = /acmesolver/;

/** Lists the images that run as soon as a rendered chart is installed, and that its pods may pull. */
export function imagesToStart(rendered: string): string[] {
  // CRDs and dashboards are most of a chart's output, and parsing them would take seconds.
  const documents = rendered
    .split(/^---$/m)
    .filter((text) => /image/.test(text) && !/^kind: (CustomResourceDefinition|ConfigMap|Secret)$/m.test(text))
    .filter((text) => !/imagePullPolicy"?: "?Never/.test(text));
  const objects = documents.flatMap(parseManifest).filter(startsAtInstall);
  return imagesNeededBy(objects).filter((image) => !RUNS_LATER.test(image));
}

function startsAtInstall(object: KubeObject): boolean {
  const hooks = object.metadata.annotations?.['helm.sh/hook'] ?? 'install';
  return hooks.includes('install') && object.kind !== 'CronJob' && valueAt(object, 'spec', 'replicas') !== 0;
}
