import { isMap, valueAt } from '../../engine/values.ts';
import type { Settings } from '../../settings/table.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';

export type Config = Record<string, unknown>;

/** What `--distro-config` holds. `lists` are the paths of the lists of maps that Slipway adds its own entries to. */
export function readDistroConfig({ distroConfig }: Settings, lists: string[][]): Config {
  if (!distroConfig) return {};
  const file = readYamlMap(distroConfig, 'distribution config');
  for (const path of lists) {
    const value = valueAt(file.data, ...path) ?? [];
    if (!Array.isArray(value) || !value.every(isMap)) {
      throw file.errorAt(path, `${path.join('.')} is not a list of maps.`, 'Write each entry as `- key: value`.');
    }
  }
  return file.data;
}

export function listAt(config: Config, ...path: string[]): Config[] {
  return [valueAt(config, ...path) ?? []].flat() as Config[];
}
