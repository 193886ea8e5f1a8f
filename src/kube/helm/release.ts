export interface Chart {
  /** An `https://` repository or an `oci://` registry path. Without one, `name` is a local archive or folder. */
  repository?: string;
  name: string;
  /** The newest, when left out. */
  version?: string;
}

export interface ReleaseName {
  name: string;
  namespace: string;
}

export interface Release extends ReleaseName {
  chart: Chart;
  /** Merged in order. They reach Helm on standard input. */
  values: object[];
  scope: 'app' | 'cluster';
}

export type Values = Record<string, unknown>;

/** Helm release labels. The first marks a release as Slipway's; it is also on the CRDs that Slipway made for one. */
export const SCOPE_LABEL = 'slipway/scope';
export const INPUTS_LABEL = 'slipway/inputs';
/** Helm copies labels to later revisions, so this one tells when someone else has upgraded or rolled back. */
export const REVISION_LABEL = 'slipway/revision';
/** On the CRDs that Slipway made for a release. */
export const RELEASE_LABEL = 'slipway/release';

export function isMap(value: unknown): value is Values {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** As Helm merges values files: maps key by key, anything else replaced. */
export function mergeValues(layers: object[]): Values {
  const merged = new Map<string, unknown>();
  for (const [key, value] of layers.flatMap((layer) => Object.entries(layer))) {
    const earlier = merged.get(key);
    if (value !== undefined) merged.set(key, isMap(earlier) && isMap(value) ? mergeValues([earlier, value]) : value);
  }
  return Object.fromEntries(merged);
}

/** The value at a path of keys, if there is one. */
export function valueAt(values: unknown, ...path: string[]): unknown {
  return path.reduce((found, key) => (isMap(found) ? found[key] : undefined), values);
}
