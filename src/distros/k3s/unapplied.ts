// k3s reads its files only as it starts.

import { stat } from 'node:fs/promises';
import { isSlipways, optionText, sourcedOptions } from './in-force.ts';
import { installedRole, REGISTRIES, serviceDropIn, USERS_REGISTRIES } from './layout.ts';
import { readSources } from './option-sources.ts';
import { serviceState } from './service.ts';

/** The user's files that have changed since k3s last started. OpenRC does not tell when that was. */
export async function unappliedFiles(signal: AbortSignal): Promise<string[]> {
  const role = installedRole();
  const startedAt = role && (await serviceState(role, signal)).startedAt;
  if (!role || !startedAt) return [];
  const { paths, configFile } = readSources(role);
  const registries = optionText(sourcedOptions(role), 'private-registry') ?? USERS_REGISTRIES;
  const isOurs = (path: string): boolean => isSlipways(path) || [REGISTRIES, serviceDropIn(role)].includes(path);
  const changedAmong = async (candidates: string[]): Promise<string[]> => {
    const changed: string[] = [];
    for (const path of candidates) {
      // A file that was moved into place keeps its time of modification.
      const at = (await stat(path).catch(() => undefined))?.ctimeMs ?? 0;
      // The time of the start is cut to the second, and a clock that was set back proves nothing.
      if (at > startedAt + 1_000 && at < Date.now() + 1_000) changed.push(path);
    }
    return changed;
  };
  const files = await changedAmong([...paths, registries]);
  // Only its directory tells of a drop-in that was removed.
  return files.length > 0 ? files.filter((path) => !isOurs(path)) : changedAmong([`${configFile}.d`]);
}
