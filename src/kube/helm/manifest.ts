import { parseAllDocuments, type Tags } from 'yaml';
import type { KubeObject } from '../objects.ts';

/** The documents in a text as Helm and Kubernetes read them: YAML 1.1, where `no` is false, less its dates and times. */
export function parseDocuments(text: string): unknown[] {
  const customTags = (tags: Tags): Tags =>
    tags.filter((tag) => typeof tag === 'string' || !(tag.format === 'TIME' || tag.tag.endsWith(':timestamp')));
  const documents = parseAllDocuments(text, { version: '1.1', uniqueKeys: false, logLevel: 'silent', customTags });
  return documents.map((document) => document.toJS({ maxAliasCount: -1 }));
}

/** The objects in what Helm rendered. */
export function parseManifest(text: string): KubeObject[] {
  return (parseDocuments(text) as (KubeObject | null)[])
    .flatMap((object) => (object?.kind === 'List' ? ((object.items ?? []) as KubeObject[]) : [object]))
    .filter((object): object is KubeObject => !!object?.kind && !!object.metadata?.name);
}

/** The objects from a chart's `crds` folders, which Helm itself installs once and never upgrades. */
export function crdsIn(rendered: string): KubeObject[] {
  return rendered
    .split(/^(?=# Source: )/m)
    .filter((file) => /^# Source: (?!.*\/templates\/)(.*\/)?crds\//.test(file))
    .flatMap(parseManifest);
}

/** Puts the objects that name no namespace into this one. The API ignores it for kinds that have none. */
export function inNamespace(objects: KubeObject[], namespace: string): KubeObject[] {
  return objects.map((object) => ({
    ...object,
    metadata: { ...object.metadata, namespace: object.metadata.namespace || namespace },
  }));
}
