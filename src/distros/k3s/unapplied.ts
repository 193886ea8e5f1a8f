// k3s reads its files only at startup, so a later edit has no effect until k3s restarts.

import { stat } from 'node:fs/promises';
import { isSlipways, optionText, sourcedOptions } from './in-force.ts';
import { installedRole, REGISTRIES, serviceDropIn, USERS_REGISTRIES } from './layout.ts';
import { readSources } from './option-sources.ts';
import { serviceState } from './service.ts';

/** Lists the user's files that have changed since k3s last started. OpenRC does not report the start time. */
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
      // ctime is used because a file that was moved into place keeps its mtime.
      const at = (await stat(path).catch(() => undefined))?.ctimeMs ?? 0;
      // The start time is rounded down to a second. A time in the future only shows that the clock was set back.
      if (at > startedAt + 1_000 && at < Date.now() + 1_000) changed.push(path);
    }
    return changed;
  };
  const files = await changedAmong([...paths, registries]);
  // A removed drop-in can be detected only from the ctime of its directory.
  return files.length > 0 ? files.filter((path) => !isOurs(path)) : changedAmong([`${configFile}.d`]);
}
