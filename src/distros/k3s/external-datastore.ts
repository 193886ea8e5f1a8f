import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { withTimeout } from '../../engine/async.ts';
import { usageError } from '../../engine/errors.ts';
import { type Finding, fail, warn } from '../../engine/findings.ts';
import { secret } from '../../engine/redact.ts';
import { canConnect } from '../../host/connect.ts';
import type { Settings } from '../../settings/table.ts';
import { optionText, type SourcedOptions, sourcedOptions } from './in-force.ts';
import { installedRole } from './layout.ts';

const PORTS: Record<string, number> = { postgres: 5432, postgresql: 5432, mysql: 3306, nats: 4222 };
const ETCD_PORT = 2379;
const CONNECT_WITHIN_MS = 5_000;

interface ExternalDatastore {
  /** Without the credentials. */
  description: string;
  /** None for a socket or a file. */
  servers: { host: string; port: number }[];
  source: string;
  /** Whether the token that opens it is among k3s's options, and so outlives the data directory. */
  hasToken: boolean;
}

/** Where k3s keeps the cluster, if that is not its data directory. An etcd that is on the disk outranks the option. */
export function externalDatastore(
  dataDir: string,
  options: SourcedOptions = sourcedOptions(),
): ExternalDatastore | undefined {
  const given = options.get('datastore-endpoint')?.at(-1);
  if (!given || installedRole() === 'worker' || existsSync(join(dataDir, 'server/db/etcd/member'))) return undefined;
  const scheme = /^(\w+):\/\//.exec(given.value)?.[1] ?? 'http';
  secret(/:\/\/[^:@/]*:(.*)@/s.exec(given.value)?.[1] ?? '');
  // A password may hold any sign, and MySQL's driver has the address as tcp(HOST:PORT).
  const addresses = given.value
    .replace(/^.*@|\w+:\/\//gs, '')
    .split(',')
    .map((each) => /^(?:tcp\()?(?:\[([\da-f:]+)\]|([\w.-]+))(?::(\d+))?\)?(?:[/?]|$)/i.exec(each.trim()));
  const servers = addresses.flatMap((parts) =>
    parts && scheme !== 'sqlite' && !scheme.startsWith('unix')
      ? { host: String(parts[1] ?? parts[2]), port: Number(parts[3] ?? PORTS[scheme] ?? ETCD_PORT) }
      : [],
  );
  const where = servers.map(({ host, port }) => `${host.includes(':') ? `[${host}]` : host}:${port}`).join(', ');
  return {
    description: `the external ${scheme.startsWith('http') ? 'etcd' : scheme} datastore${where && ` at ${where}`}`,
    servers,
    source: given.source,
    hasToken: !!(optionText(options, 'token') ?? optionText(options, 'token-file')),
  };
}

interface DatastoreUse {
  settings: Settings;
  options: SourcedOptions;
  isJoining: boolean;
  /** The files that k3s has not read yet. */
  unapplied: string[];
  online: boolean;
}

export async function datastoreFindings(use: DatastoreUse, signal: AbortSignal): Promise<Finding[]> {
  const id = 'k3s.datastore';
  const { dataDir, clusterInit } = use.settings;
  const datastore = externalDatastore(dataDir, use.options);
  if (!datastore) return [];
  const { description, servers, source, hasToken } = datastore;
  const names = `${source} names ${description}`;
  if (use.isJoining) {
    const fix = `Give this host the same datastore-endpoint and token as the first server, and run \`slipway install\`.`;
    return [fail(id, `${names}, and join-server only adds a member to k3s's own etcd.`, fix)];
  }
  if (clusterInit)
    return [
      fail(id, `${names}, with which k3s ignores --cluster-init.`, 'Give --no-cluster-init, or remove that key.'),
    ];
  if (use.unapplied.includes(source) && existsSync(join(dataDir, 'server/db/state.db'))) {
    const message = `${names}, but this cluster was made on SQLite, and k3s moves nothing across.`;
    return [fail(id, message, 'Remove that key; or, if the data is there already, restart k3s yourself.')];
  }
  const answers = servers.map((server) => use.online && canConnect(server, withTimeout(CONNECT_WITHIN_MS, signal)));
  if (use.online && answers.length > 0 && !(await Promise.all(answers)).includes(true))
    return [fail(id, `${names}, which takes no connection.`, 'Start it, or correct datastore-endpoint.')];
  const token = hasToken ? '' : `, together with ${join(dataDir, 'server/token')}, which alone opens it`;
  const message = `k3s keeps the cluster in ${description}. Slipway's backups do not hold it, and an uninstall does not erase it.`;
  return [warn(id, message, `Back it up with its own tools${token}.`)];
}

/** What a removal of k3s means for a datastore that stays. */
export function datastoreAtRemoval({ dataDir, keepData }: Settings): { removes: string[]; keeps: string[] } {
  const datastore = installedRole() && externalDatastore(dataDir);
  if (!datastore) return { removes: [], keeps: [] };
  const token = join(dataDir, 'server/token');
  const losesToken = !datastore.hasToken && existsSync(token);
  if (losesToken && keepData) {
    throw usageError(
      'bad-setting',
      `Only ${token} opens ${datastore.description}, and it would go with k3s. Nothing was changed.`,
      `Copy that file to /etc/rancher/k3s/token, name the copy as token-file beside datastore-endpoint, and run the same command.`,
    );
  }
  return {
    removes: losesToken ? [`${token}, without which no k3s can open that datastore again`] : [],
    keeps: [`${datastore.description}, with all of the cluster's objects`],
  };
}
