import { LineCounter, parseAllDocuments } from 'yaml';
import { SlipwayError } from '../../engine/errors.ts';
import { isMap } from '../../engine/values.ts';
import { KUBE_YAML } from '../../engine/yaml.ts';
import { parseImage } from '../../host/image-name.ts';
import type { KubeObject } from '../../kube/objects.ts';
import { CONTAINER_LISTS } from '../../kube/pull-policy.ts';
import { CRDS } from '../../kube/resources.ts';
import { describeFault } from '../../settings/yaml-file.ts';
import { straySignIn } from '../../settings/yaml-lint.ts';

/** The image to run in place of each one that is named, whatever its tag. */
export type ImageOverrides = Record<string, string>;

/** The objects in a vendor's or a user's manifest. Anything else in it is an error, so that nothing is half applied. */
export function readManifest(text: string, where: string): KubeObject[] {
  const invalid = (problem: string): SlipwayError =>
    new SlipwayError('manifest-invalid', `The manifest ${where} ${problem}.`, {
      fix: 'Check that it is the file that you meant, and that `kubectl apply --dry-run=client` takes it.',
    });
  const lineCounter = new LineCounter();
  const documents = parseAllDocuments(text, { ...KUBE_YAML, lineCounter });
  const [fault] = documents.flatMap(({ errors }) => errors);
  if (fault) throw invalid(`is not valid YAML at line ${fault.linePos?.[0].line}: ${describeFault(fault)}`);
  const [sign] = documents.flatMap((document) => straySignIn(document, text) ?? []);
  if (sign !== undefined)
    throw invalid(
      `has a value at line ${lineCounter.linePos(sign).line} that begins with ${text[sign]} and lacks quotes`,
    );
  const objects = documents
    .map((document) => document.toJS({ maxAliasCount: -1 }) as KubeObject | null)
    .filter((document) => document !== null)
    .flatMap((object) => (object.kind === 'List' ? ((object.items ?? []) as KubeObject[]) : [object]));
  const odd = objects.findIndex((object) => !object?.apiVersion || !object.kind || !object.metadata?.name);
  if (odd >= 0) throw invalid(`has a document without apiVersion, kind or metadata.name (number ${odd + 1})`);
  if (objects.length === 0) throw invalid('holds no objects');
  return objects;
}

export function withImages(objects: KubeObject[], images: ImageOverrides = {}): KubeObject[] {
  const overrides = new Map(Object.entries(images));
  const copies = structuredClone(objects);
  for (const container of containersIn(copies)) {
    container.image = overrides.get(parseImage(container.image).name) ?? container.image;
  }
  return copies;
}

/** Every image that the objects name, also in the `image` fields of custom resources. */
export function imagesIn(objects: KubeObject[]): string[] {
  const find = (value: unknown): string[] =>
    Object.entries(typeof value === 'object' ? (value ?? {}) : {}).flatMap(([key, inner]) =>
      key === 'image' && typeof inner === 'string' ? [inner] : find(inner),
    );
  return [...new Set(find(objects.filter(({ kind }) => kind !== CRDS.kind).map(({ spec }) => spec)))];
}

function containersIn(value: unknown): { image: string }[] {
  return Object.entries(typeof value === 'object' ? (value ?? {}) : {}).flatMap(([key, inner]) =>
    CONTAINER_LISTS.includes(key) && Array.isArray(inner)
      ? inner.filter((container) => isMap(container) && typeof container.image === 'string')
      : containersIn(inner),
  );
}
