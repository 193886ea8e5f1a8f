import { Database } from 'bun:sqlite';
import { copyFile } from 'node:fs/promises';
import { join } from 'node:path';
import { binary } from '../distros/k3s/layout.ts';
import { codeOf, messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { run } from '../host/exec.ts';
import { exists, ifPresent, removeFile } from '../host/files.ts';
import type { K3sBackup } from './format.ts';

export const SQLITE_FILE = 'state.db';
/** What was committed last may be only in the write-ahead log. */
export const SQLITE_FILES = [SQLITE_FILE, `${SQLITE_FILE}-wal`];
const BUSY_TIMEOUT_MS = 30_000;

export function datastoreFolder(dataDir: string): string {
  return join(dataDir, 'server/db');
}

/** As k3s decides it: etcd's data wins over SQLite's. */
export async function datastoreKind(dataDir: string): Promise<K3sBackup['datastore'] | undefined> {
  if (await exists(join(datastoreFolder(dataDir), 'etcd/member'))) return 'etcd';
  return (await exists(join(datastoreFolder(dataDir), SQLITE_FILE))) ? 'sqlite' : undefined;
}

/** One transaction's view of a database that is in use. False if SQLite cannot make sense of the file. */
export async function copyLiveSqlite(dataDir: string, into: string): Promise<boolean> {
  const copy = join(into, SQLITE_FILE);
  let database: Database | undefined;
  try {
    database = new Database(join(datastoreFolder(dataDir), SQLITE_FILE), { readonly: true });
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

/** The files as they lie, which agree with each other only while k3s is stopped. */
export async function copyStoppedSqlite(dataDir: string, into: string): Promise<void> {
  for (const name of SQLITE_FILES) await ifPresent(copyFile(join(datastoreFolder(dataDir), name), join(into, name)));
}

export async function snapshotEtcd(dataDir: string, into: string, signal: AbortSignal): Promise<void> {
  await run([binary(), 'etcd-snapshot', 'save', '--name=slipway', `--data-dir=${dataDir}`, `--dir=${into}`], {
    signal,
  });
}
