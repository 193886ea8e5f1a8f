// Real etcd serves both of k3s's datastore modes. Where k3s uses SQLite, etcd's database file is stored as db/state.db.
// If the host has kine, which the real k3s embeds, kine is used instead.
import { randomBytes } from 'node:crypto';
import { existsSync, linkSync, mkdirSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { disguise, run, supervise } from './children.ts';
import { hostPort } from './families.ts';
import { readIfThere, readOrCreate, save } from './files.ts';
import { fatal, log, retry } from './log.ts';

export const LOCAL_ETCD = 'http://127.0.0.1:2379';
export const KINE = '/opt/lab/bin/kine';
const db = (config, name) => join(config.data, 'server/db', name);
const peerUrl = (address) => `http://${hostPort(address, 2380)}`;
export const hasEtcdData = (config) => existsSync(db(config, 'etcd/member/wal'));
const nodeOfMember = ({ name = '' }) => name.replace(/-[0-9a-f]{8}$/, '');

export async function etcd(path, body = {}, endpoint = LOCAL_ETCD) {
  const signal = AbortSignal.timeout(10_000);
  const response = await fetch(`${endpoint}/v3/${path}`, { method: 'POST', body: JSON.stringify(body), signal });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.message);
  return reply;
}

export const members = async (endpoint?) => (await etcd('cluster/member/list', {}, endpoint)).members;
const serving = () => retry(() => etcd('kv/range', { key: btoa('health') }), 30);
const newMemberName = (node) => `${node.name}-${randomBytes(4).toString('hex')}`;

function restore(file, directory, name, address) {
  run('etcdctl', [
    ...['snapshot', 'restore', file, '--skip-hash-check', `--data-dir=${directory}`, `--name=${name}`],
    ...[`--initial-cluster=${name}=${peerUrl(address)}`, `--initial-advertise-peer-urls=${peerUrl(address)}`],
  ]);
}

function launch(config, directory, name, address, flags) {
  const clients = [...new Set([LOCAL_ETCD, `http://${hostPort(address, 2379)}`])];
  const args = Object.entries({
    name,
    'data-dir': directory,
    'listen-client-urls': clients.join(),
    'advertise-client-urls': clients.at(-1),
    'listen-peer-urls': peerUrl(address),
    'initial-advertise-peer-urls': peerUrl(address),
    'initial-cluster': `${name}=${peerUrl(address)}`,
    'unsafe-no-fsync': true,
    'strict-reconfig-check': false,
    'log-level': 'warn',
    'experimental-warning-apply-duration': '10s',
    'experimental-watch-progress-notify-interval': '5s',
    ...flags,
  }).map(([key, value]) => `--${key}=${value}`);
  const onExit = (lastWords) => lastWords.includes('permanently removed') && save(join(directory, 'tombstone'), '');
  const env = { NO_PROXY: '*' };
  supervise('etcd', disguise(config, 'etcd', '/usr/bin/etcd'), args, { onExit, env });
}

const etcdctl = (args, input?) =>
  run('etcdctl', [`--endpoints=${LOCAL_ETCD}`, '--command-timeout=30s', ...args], input);

/** Returns keys and values in base64. kine has no JSON gateway, so it is queried through etcdctl. */
export async function entriesUnder(prefix) {
  const range = { key: btoa(`${prefix}/`), range_end: btoa(`${prefix}0`) };
  const reply = existsSync(KINE)
    ? JSON.parse(etcdctl(['get', '--prefix', `${prefix}/`, '-w', 'json']))
    : await etcd('kv/range', range);
  return reply.kvs ?? [];
}

export async function putEntry(key, value) {
  if (existsSync(KINE)) etcdctl(['put', key], value);
  else await etcd('kv/put', { key: btoa(key), value: value.toString('base64') });
}

async function startKine(config, state) {
  const database = `sqlite://${state}?_journal_mode=WAL&_busy_timeout=30000&_txlock=immediate&cache=shared`;
  const args = [`--endpoint=${database}`, '--listen-address=127.0.0.1:2379', '--metrics-bind-address=0'];
  supervise('kine', disguise(config, 'kine', KINE), args);
  await retry(() => entriesUnder('/health'), 100);
}

/** Only state.db persists between starts, so it can be backed up and restored by copying, as with SQLite. */
export async function startSingleStore(config) {
  const [state, scratch] = [db(config, 'state.db'), join(config.data, 'server/etc/kine')];
  rmSync(scratch, { recursive: true, force: true });
  mkdirSync(db(config, ''), { recursive: true, mode: 0o700 });
  if (existsSync(KINE)) return startKine(config, state);
  if (existsSync(state)) restore(state, scratch, 'kine', '127.0.0.1');
  const quick = { 'heartbeat-interval': 30, 'election-timeout': 150, 'backend-batch-interval': '30ms' };
  launch(config, scratch, 'kine', '127.0.0.1', quick);
  await serving();
  rmSync(`${state}.new`, { force: true });
  linkSync(join(scratch, 'member/snap/db'), `${state}.new`);
  renameSync(`${state}.new`, state);
}

const PATIENT = { 'heartbeat-interval': 250, 'election-timeout': 2500 };

function setAside(config) {
  if (existsSync(db(config, 'etcd'))) renameSync(db(config, 'etcd'), db(config, `etcd-old-${Date.now()}`));
}

export function forgetRemovedMember(config) {
  if (!existsSync(db(config, 'etcd/tombstone'))) return;
  log.info('tombstone file has been detected, removing data dir to rejoin the cluster');
  setAside(config);
}

/** Makes this node the only member, with the contents of `file`. */
function seed(config, node, file) {
  const name = newMemberName(node);
  const draft = db(config, 'etcd-tmp');
  rmSync(draft, { recursive: true, force: true });
  restore(file, draft, name, node.ip);
  save(join(draft, 'name'), name);
  setAside(config);
  renameSync(draft, db(config, 'etcd'));
}

export function resetEtcd(config, node) {
  const snapshot = config.flags['cluster-reset-restore-path'];
  if (snapshot && !existsSync(snapshot)) fatal(`etcd: snapshot path does not exist: ${snapshot}`);
  // Most releases unzip the snapshot, but v1.35.5 and v1.36.3 cannot when its path is absolute.
  if (snapshot?.endsWith('.zip')) fatal("the lab's stand-in for k3s does not restore a compressed snapshot");
  if (snapshot || hasEtcdData(config)) seed(config, node, snapshot || db(config, 'etcd/member/snap/db'));
}

export async function startEtcd(config, node) {
  const state = db(config, 'state.db');
  if (!hasEtcdData(config) && existsSync(state)) {
    log.info('Migrating content from sqlite to etcd');
    seed(config, node, state);
    renameSync(state, `${state}.migrated`);
  }
  const name = readOrCreate(db(config, 'etcd/name'), () => newMemberName(node));
  launch(config, db(config, 'etcd'), name, node.ip, PATIENT);
  await promote(name);
  const check = async () => {
    const found = (await members()).map((member) => `${member.name}=${member.peerURLs[0]}`);
    const expected = `${name}=${peerUrl(node.ip)}`;
    if (found.includes(expected)) return;
    throw new Error(`this server is a not a member of the etcd cluster. Found [${found}], expect: ${expected}`);
  };
  await retry(check, 5000, ({ message }) => log.info(`Failed to test data store connection: ${message}`));
}

/** A new member starts as a learner, so that a failed join cannot break the quorum. */
async function promote(name, known = []) {
  await retry(async () => {
    if (await etcd('kv/range', { key: btoa('health') }).catch(() => false)) return;
    const all = await members(known[0]);
    const self = all.find((member) => member.name === name);
    const voter = all.find((member) => !member.isLearner && member.clientURLs);
    await etcd('cluster/member/promote', { ID: self.ID }, voter.clientURLs[0]);
  }, 100);
  await serving();
}

export async function joinEtcd(config, node, endpoint) {
  const name = readIfThere(db(config, 'etcd/name'))?.trim() ?? newMemberName(node);
  const isSelf = (member) => member.peerURLs.includes(peerUrl(node.ip));
  const before = await members(endpoint);
  if (before.some((member) => nodeOfMember(member) === node.name && member.name !== name)) {
    fatal('etcd cluster join failed: duplicate node name found, please use a unique name for this node');
  }
  save(db(config, 'etcd/name'), name);
  if (!before.some(isSelf)) {
    const add = () => etcd('cluster/member/add', { peerURLs: [peerUrl(node.ip)], isLearner: true }, endpoint);
    await retry(add, 1000, ({ message }) => log.info(`Waiting for other members to finish joining: ${message}`));
  }
  const cluster = (await members(endpoint)).map(
    (member) => `${isSelf(member) ? name : member.name}=${member.peerURLs}`,
  );
  const joining = { 'initial-cluster': cluster.join(), 'initial-cluster-state': 'existing' };
  launch(config, db(config, 'etcd'), name, node.ip, { ...PATIENT, ...joining });
  await promote(name, [endpoint]);
}
