import * as z from 'zod/mini';
import { SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { mergeValues, type Values } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import type { ReleaseName } from '../kube/helm/release.ts';
import { decodeSecret, encodeSecret, type KubeObject, named, OURS, SECRETS } from '../kube/objects.ts';
import { NO_VALUES } from '../settings/table/monitoring.ts';
import type { Settings } from '../settings/table.ts';
import { readYamlMap } from '../settings/yaml-file.ts';
import { KEEP } from './monitoring/names.ts';

const FORMAT = 1;
const KEY = 'values.json';
const CREDENTIAL = /(password|token|(secret|access|api)_?key|client_?secret)$/i;

const stored = z.object({ format: z.literal(FORMAT), values: z.record(z.string(), z.unknown()) });

/** The values passed in this run, by release. Several files for one release are merged in order. */
export function givenValues({ componentValues }: Settings): Map<string, Values> {
  const given = new Map<string, Values>();
  for (const entry of componentValues) {
    const [release = '', ...rest] = entry.split('=');
    const file = rest.join('=');
    given.set(release, file === NO_VALUES ? {} : mergeValues([given.get(release) ?? {}, readValuesFile(file)]));
  }
  return given;
}

export async function rememberedValues(kube: Kube, release: ReleaseName): Promise<Values> {
  const { name, namespace } = valuesSecret(release).metadata;
  const text = decodeSecret(await kube.get(SECRETS, name, namespace))[KEY];
  return text === undefined ? {} : parseStoredValues(text, release);
}

export function parseStoredValues(text: string, release: ReleaseName): Values {
  try {
    return hideCredentials(stored.parse(JSON.parse(text)).values);
  } catch {
    const { name, namespace } = valuesSecret(release).metadata;
    throw new SlipwayError(
      'values-unreadable',
      `Secret ${namespace}/${name} is corrupt, or was written by a newer Slipway.`,
      {
        fix: `Use the newest Slipway, or pass the values again with --component-values ${release.name}=FILE.`,
      },
    );
  }
}

/** The content is stored, so that a rerun needs no file. A Secret is used, since the values may contain passwords. */
export async function rememberValues(kube: Kube, release: ReleaseName, values: Values): Promise<void> {
  const object = valuesSecret(release);
  if (Object.keys(values).length === 0) return kube.remove(object);
  await kube.apply({
    ...object,
    metadata: { ...object.metadata, labels: { ...OURS, ...KEEP } },
    data: encodeSecret({ [KEY]: JSON.stringify({ format: FORMAT, values }) }),
  });
}

function valuesSecret({ name, namespace }: ReleaseName): KubeObject {
  return named(SECRETS, `slipway-values-${name}`, namespace);
}

export function readValuesFile(path: string): Values {
  return hideCredentials(readYamlMap(path, 'values file', { asKubernetes: true }).data);
}

/** Registers credentials for redaction, since Helm quotes values in its errors. */
function hideCredentials<T>(values: T): T {
  for (const [key, value] of Object.entries(typeof values === 'object' ? (values ?? {}) : {})) {
    if (typeof value === 'string' && CREDENTIAL.test(key)) secret(value);
    else hideCredentials(value);
  }
  return values;
}
