// k3s etcd-snapshot save, ls and delete.
import { existsSync, mkdirSync, readdirSync, rmSync, statSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { run } from './children.ts';
import { DEFAULT_DATA_DIR, loadFlags } from './config.ts';
import { hasEtcdData, LOCAL_ETCD, members } from './datastore.ts';
import { flagTable } from './flags.ts';
import { log } from './log.ts';
import { printTable } from './token-command.ts';

const FLAGS = flagTable('config debug? data-dir node-name name dir etcd-snapshot-dir etcd-server etcd-token');

function save(flags, folder) {
  const name = `${flags.name ?? 'on-demand'}-${flags['node-name'] ?? hostname()}-${Math.floor(Date.now() / 1000)}`;
  mkdirSync(folder, { recursive: true, mode: 0o700 });
  run('etcdctl', ['--endpoints', LOCAL_ETCD, 'snapshot', 'save', join(folder, name)]);
  log.info(`Snapshot ${name} saved.`);
}

function list(_flags, folder) {
  const rows = (existsSync(folder) ? readdirSync(folder) : []).map((name) => {
    const { size, mtime } = statSync(join(folder, name));
    return [name, `file://${join(folder, name)}`, size, mtime.toISOString().replace(/\.\d+/, '')];
  });
  printTable([['Name', 'Location', 'Size', 'Created'], ...rows]);
}

function remove({ operands }, folder) {
  for (const name of operands) {
    rmSync(join(folder, name));
    log.info(`Snapshot ${name} deleted.`);
  }
}

export async function snapshotCommand([name, ...args]) {
  const command = { save, ls: list, list, delete: remove }[name];
  if (!command) throw new Error(`No help topic for '${name}'`);
  const flags = loadFlags(args, FLAGS, () => false);
  const data = flags['data-dir'] || DEFAULT_DATA_DIR;
  statSync(join(data, 'server/token'));
  await members().catch(() => {
    throw new Error('failed to get CA certs: Get "https://127.0.0.1:6443/cacerts": connect: connection refused');
  });
  if (!hasEtcdData({ data })) throw new Error('see server log for details: etcd datastore disabled');
  command(flags, flags.dir || flags['etcd-snapshot-dir'] || join(data, 'server/db/snapshots'));
}
