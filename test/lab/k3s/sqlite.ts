// A real SQLite database as state.db: etcd is filled from it at each start, and then copies every change into it.
import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { Readable } from 'node:stream';
import { run } from './children.ts';
import { fatal } from './log.ts';

/** A host asks for it with this file. It is not the default, since revisions begin again at each start. */
export const WANTS_SQLITE = '/etc/lab-sqlite';

const SQLITE = ['/usr/bin/python3', '-m', 'sqlite3'];
const EVERY_KEY = { key: btoa('\0'), range_end: btoa('\0') };
const blob = (base64 = '') => `x'${Buffer.from(base64, 'base64').toString('hex')}'`;
const fromHex = (hex) => Buffer.from(hex, 'hex').toString('base64');

/** The keys and values in a database, in base64. */
export function rowsOf(file) {
  if (!existsSync(file)) return [];
  const [python, ...args] = SQLITE;
  const printed = run(python, [...args, file, 'SELECT hex(name), hex(value) FROM kine']);
  return [...printed.matchAll(/\('(\w+)', '(\w*)'\)/g)].map((row) => ({
    key: fromHex(row[1]),
    value: fromHex(row[2]),
  }));
}

const statement = ({ type, kv }) =>
  type === 'DELETE'
    ? `DELETE FROM kine WHERE name = ${blob(kv.key)};\n`
    : `REPLACE INTO kine VALUES (${blob(kv.key)}, ${blob(kv.value)});\n`;

/** Keeps the database open with a write-ahead log, as k3s does, so the newest rows are often only in that log. */
export async function copyChanges(endpoint, file) {
  const writer = spawn('setpriv', ['--pdeathsig', 'KILL', ...SQLITE, file], { stdio: ['pipe', 'ignore', 'inherit'] });
  writer.on('exit', () => fatal('the SQLite writer exited'));
  // At the end of its input it would fold the log into the database.
  process.on('exit', () => writer.kill('SIGKILL'));
  writer.stdin.write('PRAGMA journal_mode = WAL;\nPRAGMA synchronous = OFF;\n');
  writer.stdin.write('CREATE TABLE IF NOT EXISTS kine (name BLOB PRIMARY KEY, value BLOB);\n');
  const body = JSON.stringify({ create_request: { ...EVERY_KEY, start_revision: 1 } });
  const changes = await fetch(`${endpoint}/v3/watch`, { method: 'POST', body });
  createInterface({ input: Readable.fromWeb(changes.body) })
    .on('line', (line) => writer.stdin.write((JSON.parse(line).result?.events ?? []).map(statement).join('')))
    // The watch ends only with etcd, whose exit is reported.
    .on('error', () => {});
}
