import { isMap, type Values } from '../../engine/values.ts';
import { decodeSecret, type KubeObject, SECRETS, type Secret } from '../../kube/objects.ts';
import type { App } from '../framework/app.ts';
import { inputName, withDefaults } from '../framework/inputs.ts';
import { chooseValues } from '../framework/values.ts';

const REFERENCE = /slipway-secret-reference\.([a-z0-9_-]+)\./;

/** The values to render. Each secret input that is set or required becomes a placeholder, so no secret is rendered. */
export async function valuesToRender(app: App, given: Values): Promise<Values> {
  const references = Object.entries(app.inputs)
    .filter(([key, input]) => input.secret && (input.required || given[key] != null))
    .map(([key]) => [key, referenceTo(key)]);
  const stated = { ...given, ...Object.fromEntries(references) };
  return withDefaults(app.inputs, await chooseValues(app, { given: stated }, 'render'));
}

/** Flux and Argo CD objects would contain a confidential file verbatim, so it is omitted from those formats. */
export function withoutConfidential(app: App, given: Values, isForGit: boolean): { open: Values; notes: string[] } {
  const keys = Object.keys(given).filter((key) => app.inputs[key]?.confidential && given[key] != null);
  const notes = keys
    .map(inputName)
    .map((name) =>
      isForGit
        ? `Left out: the input ${name}, which may contain secrets. Manually add the parts that are safe to commit.`
        : `The input ${name} was used to render these objects. If it contains secrets, look for them before you commit this.`,
    );
  return { open: Object.fromEntries(Object.entries(given).filter(([key]) => !isForGit || !keys.includes(key))), notes };
}

const referenceTo = (key: string): string => `slipway-secret-reference.${inputName(key)}.`;

/** The name of the first secret input that a value contains, at any depth. */
export function referenceIn(value: unknown): string | undefined {
  return REFERENCE.exec(JSON.stringify(value) ?? '')?.[1];
}

interface SecretValue {
  path: string[];
  input: string;
  /** The value consists only of the secret, so a reference can replace it. */
  isWhole: boolean;
}

/** Splits Helm values into those that are safe to commit and the paths of those that are not. */
export function splitValues(values: Values, at: string[] = []): { open: Values; secrets: SecretValue[] } {
  const open = new Map<string, unknown>();
  const secrets: SecretValue[] = [];
  for (const [key, value] of Object.entries(values)) {
    const input = referenceIn(value);
    if (!input) open.set(key, value);
    else if (!isMap(value)) secrets.push({ path: [...at, key], input, isWhole: value === referenceTo(input) });
    else {
      const inner = splitValues(value, [...at, key]);
      if (Object.keys(inner.open).length > 0) open.set(key, inner.open);
      secrets.push(...inner.secrets);
    }
  }
  return { open: Object.fromEntries(open), secrets };
}

/** Returns the note that replaces a non-empty Secret in the output. */
export function noteForSecret(object: KubeObject): string | undefined {
  if (object.kind !== SECRETS.kind) return undefined;
  const content = Object.entries({ ...decodeSecret(object as Secret), ...(object as Secret).stringData });
  if (content.length === 0) return undefined;
  const keys = content.map(([key, value]) => (referenceIn(value) ? `${key} (the input ${referenceIn(value)})` : key));
  return secretNote(object.metadata.name, object.metadata.namespace, keys);
}

export function secretNote(name: string, namespace: string | undefined, keys: string[]): string {
  return `Left out: create the Secret ${namespace ? `${namespace}/` : ''}${name} yourself, with ${keys.join(', ')}.`;
}
