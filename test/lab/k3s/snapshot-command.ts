// k3s etcd-snapshot save, ls and delete.
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { parseToken, trustedCa } from './access.ts';
import { run } from './children.ts';
import { DEFAULT_DATA_DIR, loadFlags } from './config.ts';
import { hasEtcdData, LOCAL_ETCD } from './datastore.ts';
import { FLAGS, flagTable } from './flags.ts';
import { log } from './log.ts';
import { printTable } from './token-command.ts';

const ALIASES = { dir: 'etcd-snapshot-dir', 'snapshot-compress': 'etcd-snapshot-compress', s3: 'etcd-s3' };
const OWN_FLAGS = flagTable(`config debug? data-dir node-name name etcd-server etcd-token dir etcd-snapshot-dir
  snapshot-compress? etcd-snapshot-compress? s3? etcd-s3?`);

/**
 * Returns the request that the command sends to the server. Flags are also read from the config files, under either of
 * their names.
 */
export function snapshotRequest(args, usualFile?) {
  const flags = loadFlags(args, OWN_FLAGS, () => false, usualFile);
  for (const [name, alias] of Object.entries(ALIASES)) {
    if (name in flags && alias in flags) throw new Error(`Cannot use two forms of the same flag: ${alias} ${name}`);
    flags[name] ??= flags[alias];
  }
  // The server's configuration decides about compression, unless the request sets it.
  flags['snapshot-compress'] ??= loadFlags([], FLAGS.server, () => false, usualFile)['etcd-snapshot-compress'];
  return { 'etcd-server': 'https://127.0.0.1:6443', ...flags };
}

function save(flags, directory) {
  for (const name of ['snapshot-compress', 's3'])
    if (flags[name]) throw new Error(`the lab's stand-in for k3s does not imitate --${name}`);
  const name = `${flags.name ?? 'on-demand'}-${flags['node-name'] ?? hostname()}-${Math.floor(Date.now() / 1000)}`;
  // k3s creates only its default directory.
  if (flags.dir) statSync(directory);
  else mkdirSync(directory, { recursive: true, mode: 0o700 });
  run('etcdctl', ['--endpoints', LOCAL_ETCD, 'snapshot', 'save', join(directory, name)]);
  log.info(`Snapshot ${name} saved.`);
}

function list(_flags, directory) {
  const rows = (existsSync(directory) ? readdirSync(directory) : []).map((name) => {
    const { size, mtime } = statSync(join(directory, name));
    return [name, `file://${join(directory, name)}`, size, mtime.toISOString().replace(/\.\d+/, '')];
  });
  printTable([['Name', 'Location', 'Size', 'Created'], ...rows]);
}

function remove({ operands }, directory) {
  for (const name of operands) {
    rmSync(join(directory, name));
    log.info(`Snapshot ${name} deleted.`);
  }
}

export async function snapshotCommand([name, ...args]) {
  const command = { save, ls: list, list, delete: remove }[name];
  if (!command) throw new Error(`No help topic for '${name}'`);
  const flags = snapshotRequest(args);
  const data = flags['data-dir'] || DEFAULT_DATA_DIR;
  const token = flags['etcd-token'] || readFileSync(join(data, 'server/token'), 'utf8').trim();
  await trustedCa(flags['etcd-server'], parseToken(token));
  if (!hasEtcdData({ data })) throw new Error('see server log for details: etcd datastore disabled');
  command(flags, flags.dir || join(data, 'server/db/snapshots'));
}
