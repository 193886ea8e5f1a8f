import { stringify } from 'yaml';

/** Kubernetes, k3s and their tools read YAML 1.1, in which a bare `no` or `0600` is not text. */
export function yamlText(value: unknown): string {
  return stringify(value, { version: '1.1', lineWidth: 0, aliasDuplicateObjects: false });
}
