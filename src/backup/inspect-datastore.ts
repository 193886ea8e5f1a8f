// Opens the datastore of an unpacked backup, to verify that k3s could open it too.

import { Database } from 'bun:sqlite';
import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { basename, join } from 'node:path';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { exists, pathsIn } from '../host/files.ts';
import { SQLITE_FILE } from './datastore.ts';

/** The field offsets and the magic number of the first page of etcd's database file, which bbolt writes. */
const BOLT = { magic: 16, pageSize: 24, pages: 56, length: 80, mark: 0xed0cdaed };
const SHA256_BYTES = 32;

/** Returns the result as the end of a sentence that begins with "Its datastore". */
export async function inspectDatastore(directory: string): Promise<string> {
  const sqlite = join(directory, SQLITE_FILE);
  const [file = sqlite] = (await exists(sqlite)) ? [] : await pathsIn(directory);
  const head = Buffer.from(await Bun.file(file).slice(0, BOLT.length).bytes());
  const isBolt = head.length === BOLT.length && head.readUInt32LE(BOLT.magic) === BOLT.mark;
  if (!isBolt && file !== sqlite) throw damaged(`${basename(file)} is not a snapshot of etcd`);
  return isBolt ? inspectBolt(file, head) : inspectSqlite(file);
}

function inspectSqlite(file: string): string {
  let database: Database | undefined;
  try {
    database = new Database(file);
    const faults = database.query('PRAGMA integrity_check(5)').values().flat().join('\n');
    if (faults !== 'ok') throw damaged(faults);
    const keys = Number(database.query('SELECT count(DISTINCT name) FROM kine').values()[0]?.[0]);
    if (keys === 0) throw damaged('it is empty');
    return `passes SQLite's integrity check, and has ${keys} keys`;
  } catch (error) {
    throw error instanceof SlipwayError ? error : damaged(messageOf(error));
  } finally {
    database?.close();
  }
}

async function inspectBolt(file: string, head: Buffer): Promise<string> {
  const { size } = Bun.file(file);
  const pageSize = head.readUInt32LE(BOLT.pageSize);
  if (Number(head.readBigUInt64LE(BOLT.pages)) * pageSize > size) throw damaged('it is truncated');
  // etcd appends the digest of the pages to a snapshot, and detects that digest with the same test.
  if (size % 512 !== SHA256_BYTES) return 'is an etcd database with all its pages';
  const hash = createHash('sha256');
  for await (const bytes of createReadStream(file, { end: size - SHA256_BYTES - 1 })) hash.update(bytes);
  if (
    !hash.digest().equals(
      await Bun.file(file)
        .slice(size - SHA256_BYTES)
        .bytes(),
    )
  )
    throw damaged('it does not match the checksum that etcd wrote');
  return "matches etcd's own checksum";
}

function damaged(evidence: string): SlipwayError {
  return new SlipwayError(
    'datastore-damaged',
    'The datastore in the backup is damaged, so k3s could not start from it.',
    {
      evidence,
      fix: 'Take a new backup and verify it. If it is damaged too, the datastore of the server is damaged, so keep the older backups.',
    },
  );
}
