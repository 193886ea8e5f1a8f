import { stringify, type Tags } from 'yaml';
import { documentsIn } from './yaml-documents.ts';

/** Kubernetes, Helm and k3s read YAML 1.1, in which a bare `no` or `0600` is not a string, but without its dates and times. */
export const KUBE_YAML = {
  version: '1.1',
  uniqueKeys: false,
  logLevel: 'error',
  customTags: (tags: Tags): Tags =>
    tags.filter((tag) => typeof tag === 'string' || !(tag.format === 'TIME' || tag.tag.endsWith(':timestamp'))),
} as const;

/** The documents in a tool's output. A user's file goes through `readYamlMap`, which checks it. */
export function readKubeYaml(text: string): unknown[] {
  return Array.from(documentsIn(text, "chart's output", KUBE_YAML), (document) => document.toJS({ maxAliasCount: -1 }));
}

export function yamlText(value: unknown): string {
  return stringify(value, { version: KUBE_YAML.version, lineWidth: 0, aliasDuplicateObjects: false });
}
