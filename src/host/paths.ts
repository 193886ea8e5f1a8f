import { homedir } from 'node:os';
import { join } from 'node:path';

export const ROOT_STATE = '/var/lib/slipway';
export const ROOT_CACHE = '/var/cache/slipway';
/** Below a user's home, unless they have set XDG_STATE_HOME. */
export const USERS_STATE = '.local/state/slipway';

export function isRoot(): boolean {
  return process.getuid?.() === 0;
}

/** Receipts, logs, volumes and kept data. */
export function stateDirectory(): string {
  const { XDG_STATE_HOME } = process.env;
  return isRoot() ? ROOT_STATE : XDG_STATE_HOME ? join(XDG_STATE_HOME, 'slipway') : join(homedir(), USERS_STATE);
}

/** Downloads, which can always be fetched again. */
export function cacheDirectory(): string {
  return isRoot() ? ROOT_CACHE : join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'slipway');
}

export function logDirectory(): string {
  return join(stateDirectory(), 'logs');
}

/** Where the local volumes of a cluster lie: outside every directory that a distribution's own uninstall erases. */
export function volumeDirectory(clusterKey: string): string {
  return join(stateDirectory(), 'volumes', clusterKey);
}

/** The files that Slipway generates for a cluster, which go when it goes. */
export function clusterDirectory(clusterKey: string): string {
  return join(stateDirectory(), 'clusters', clusterKey);
}
