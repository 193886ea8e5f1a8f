import { Database } from 'bun:sqlite';
import { copyFile, rename } from 'node:fs/promises';
import { join } from 'node:path';
import { externalDatastore } from '../distros/k3s/external-datastore.ts';
import { sha256OfFile } from '../download/cache.ts';
import { codeOf, messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import type { StepContext } from '../engine/plan.ts';
import { removeTree } from '../host/delete.ts';
import { exists, ifPresent, makeDirectory, removeFile, removeIfEmpty } from '../host/files.ts';
import type { K3sBackup } from './format.ts';

export const SQLITE_FILE = 'state.db';
/** The latest commits may exist only in the write-ahead log. */
export const SQLITE_FILES = [SQLITE_FILE, `${SQLITE_FILE}-wal`];
const BUSY_TIMEOUT_MS = 30_000;
const IDLE_TRIES = 20;

export function datastoreDirectory(dataDir: string): string {
  return join(dataDir, 'server/db');
}

/**
 * Uses the same order as k3s: etcd data takes precedence over an external datastore, and that over any old SQLite file.
 */
export async function datastoreKind(dataDir: string): Promise<K3sBackup['datastore'] | undefined> {
  if (await exists(join(datastoreDirectory(dataDir), 'etcd/member'))) return 'etcd';
  return !externalDatastore(dataDir) && (await exists(join(datastoreDirectory(dataDir), SQLITE_FILE)))
    ? 'sqlite'
    : undefined;
}

/** Copies a database that is in use, in one transaction. Returns false if SQLite cannot read the file. */
export async function copyLiveSqlite(dataDir: string, into: string): Promise<boolean> {
  const copy = join(into, SQLITE_FILE);
  let database: Database | undefined;
  try {
    database = new Database(join(datastoreDirectory(dataDir), SQLITE_FILE), { readonly: true });
    database.run(`PRAGMA busy_timeout = ${BUSY_TIMEOUT_MS}`);
    database.run('VACUUM INTO ?', [copy]);
    return true;
  } catch (error) {
    if (codeOf(error) === 'SQLITE_FULL') throw Object.assign(new Error(messageOf(error)), { code: 'ENOSPC' });
    if (!codeOf(error)?.startsWith('SQLITE_')) throw error;
    log(`reading the datastore: ${messageOf(error)}`);
    await removeFile(copy);
    return false;
  } finally {
    database?.close();
  }
}

/** Copies the files directly. They are consistent with each other only while k3s is stopped. */
export async function copyStoppedSqlite(dataDir: string, into: string): Promise<void> {
  for (const name of SQLITE_FILES) {
    await removeFile(join(into, name));
    await ifPresent(copyFile(join(datastoreDirectory(dataDir), name), join(into, name)));
  }
}

/** Copies the files directly while k3s is running. Returns false if they changed during every attempt. */
export async function copyIdleSqlite(dataDir: string, into: string): Promise<boolean> {
  const digests = async (directory: string): Promise<string> =>
    (await Promise.all(SQLITE_FILES.map((name) => ifPresent(sha256OfFile(join(directory, name)))))).join();
  for (let tries = 0; tries < IDLE_TRIES; tries++) {
    await copyStoppedSqlite(dataDir, into);
    const [own, copied] = await Promise.all([datastoreDirectory(dataDir), into].map(digests));
    if (own === copied) return true;
  }
  return false;
}

/** k3s recreates `tls` and `cred` from the datastore, and does not start if the files on disk are newer. */
const REPLACED = ['tls', 'cred', 'db/etcd', ...[...SQLITE_FILES, `${SQLITE_FILE}-shm`].map((name) => `db/${name}`)];

interface Replacement {
  /** k3s's `server` directory. */
  server: string;
  aside: string;
  place(): Promise<void>;
  /** Called when `place` has failed and the host's own datastore has been moved back. */
  onRollback(): Promise<void>;
}

/** Moves a stopped server's datastore and keys aside for `place`, and back if that fails. */
export async function replaceDatastore(
  { server, aside, place, onRollback }: Replacement,
  { warn }: Pick<StepContext, 'warn'>,
): Promise<void> {
  await makeDirectory(join(server, '..'));
  await makeDirectory(join(server, 'db'), { mode: 0o700 });
  const present: string[] = [];
  for (const name of REPLACED) if (await exists(join(server, name))) present.push(name);
  if (present.length > 0) {
    warn('restore.replaced', `The datastore that is replaced is kept in ${aside}.`);
    await makeDirectory(join(aside, 'db'), { mode: 0o700 });
    await ifPresent(copyFile(join(server, 'token'), join(aside, 'token')));
  }
  try {
    for (const name of present) await rename(join(server, name), join(aside, name));
    await place();
  } catch (error) {
    try {
      await rollback(server, aside, present);
      if (present.length > 0) {
        await onRollback();
        warn('restore.rollback', `The earlier datastore is back in ${server}, and k3s is stopped.`);
      }
    } catch (second) {
      warn('restore.rollback', `Some files could not be moved back from ${aside} to ${server}: ${messageOf(second)}`);
    }
    throw error;
  }
}

/** Uses only removals and renames, which also work on a full disk. */
async function rollback(server: string, aside: string, present: string[]): Promise<void> {
  for (const name of SQLITE_FILES) await removeFile(join(server, 'db', `${name}.new`));
  for (const name of REPLACED) {
    const wasMoved = await exists(join(aside, name));
    const path = join(server, name);
    if (wasMoved || !present.includes(name)) await removeTree(path, { recorded: [path] });
    if (wasMoved) await rename(join(aside, name), join(server, name));
  }
  await ifPresent(rename(join(aside, 'token'), join(server, 'token')));
  await removeIfEmpty(join(aside, 'db'));
  await removeIfEmpty(aside);
}
