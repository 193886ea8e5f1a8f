import { homedir } from 'node:os';
import { join } from 'node:path';

export const ROOT_STATE = '/var/lib/slipway';
export const ROOT_CACHE = '/var/cache/slipway';
/** This is relative to the user's home directory, and is used unless XDG_STATE_HOME is set. */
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

/** The local volumes of a cluster are stored outside every directory that a distribution's uninstall script deletes. */
export function volumeDirectory(clusterKey: string): string {
  return join(stateDirectory(), 'volumes', clusterKey);
}

/** The files that Slipway generates for a cluster. They are deleted with the cluster. */
export function clusterDirectory(clusterKey: string): string {
  return join(stateDirectory(), 'clusters', clusterKey);
}
