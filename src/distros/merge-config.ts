type Config = Record<string, unknown>;

const isMap = (value: unknown): value is Config => typeof value === 'object' && value !== null && !Array.isArray(value);

/** `over` laid on `base`: maps are merged key by key, and anything else, a list too, is replaced. */
export function mergeConfig(base: Config, over: Config): Config {
  const merged = new Map(Object.entries(base));
  for (const [key, value] of Object.entries(over)) {
    const under = merged.get(key);
    merged.set(key, isMap(under) && isMap(value) ? mergeConfig(under, value) : value);
  }
  return Object.fromEntries(merged);
}
