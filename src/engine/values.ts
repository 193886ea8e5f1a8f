export type Values = Record<string, unknown>;

export function isMap(value: unknown): value is Values {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** The value at a path of keys, if there is one. */
export function valueAt(values: unknown, ...path: string[]): unknown {
  return path.reduce((found, key) => (isMap(found) ? found[key] : undefined), values);
}

/** Merges `over` into `base`: maps are merged key by key, and anything else, a list too, is replaced. */
export function mergeConfig(base: object, over: object): Values {
  const merged = new Map<string, unknown>(Object.entries(base));
  for (const [key, value] of Object.entries(over)) {
    const under = merged.get(key);
    if (value !== undefined) merged.set(key, isMap(under) && isMap(value) ? mergeConfig(under, value) : value);
  }
  return Object.fromEntries(merged);
}

/** As Helm merges values files, in order. */
export function mergeValues(layers: object[]): Values {
  return layers.reduce<Values>(mergeConfig, {});
}

export function withoutUnset<T extends object>(values: T): Partial<T> {
  return Object.fromEntries(Object.entries(values).filter(([, value]) => value !== undefined)) as Partial<T>;
}

/** Undefined for a text that is not JSON. */
export function parseJson<T>(text = ''): T | undefined {
  try {
    return JSON.parse(text) as T;
  } catch {
    return undefined;
  }
}

/** For messages: 2026-12-25 12:00:00 UTC. */
export const describeTime = (iso: string): string => iso.replace('T', ' ').replace(/(\.\d+)?Z$/, ' UTC');

/** For file names: 20261225-120000, in UTC. */
export function timeStamp(): string {
  return new Date().toISOString().replace(/[-:]/g, '').replace('T', '-').slice(0, 15);
}
