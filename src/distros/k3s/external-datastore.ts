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
  /** The description never contains the credentials. */
  description: string;
  /** This is empty if the datastore is a socket or a file. */
  servers: { host: string; port: number }[];
  source: string;
  /**
   * Whether the token that decrypts the datastore is set in k3s's options, and so survives deleting the data directory.
   */
  hasToken: boolean;
}

/** Returns the external datastore, if k3s uses one. Embedded etcd data on disk takes precedence over the option. */
export function externalDatastore(
  dataDir: string,
  options: SourcedOptions = sourcedOptions(),
): ExternalDatastore | undefined {
  const given = options.get('datastore-endpoint')?.at(-1);
  if (!given || installedRole() === 'worker' || existsSync(join(dataDir, 'server/db/etcd/member'))) return undefined;
  const scheme = /^(\w+):\/\//.exec(given.value)?.[1] ?? 'http';
  secret(/:\/\/[^:@/]*:(.*)@/s.exec(given.value)?.[1] ?? '');
  // A password may contain any character, and the MySQL driver writes the address as tcp(HOST:PORT).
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
  const names = `${source} configures ${description}`;
  if (use.isJoining) {
    const fix = `Set the same datastore-endpoint and token on this host as on the first server, and run \`slipway install\`.`;
    return [fail(id, `${names}, but join-server can only add a member to k3s's embedded etcd.`, fix)];
  }
  if (clusterInit)
    return [
      fail(id, `${names}, with which k3s ignores --cluster-init.`, 'Pass --no-cluster-init, or remove that key.'),
    ];
  if (use.unapplied.includes(source) && existsSync(join(dataDir, 'server/db/state.db'))) {
    const message = `${names}, but this cluster was created with SQLite, and k3s does not migrate the data.`;
    return [fail(id, message, 'Remove that key. Or, if the data is already in that datastore, restart k3s yourself.')];
  }
  const answers = servers.map((server) => use.online && canConnect(server, withTimeout(CONNECT_WITHIN_MS, signal)));
  if (use.online && answers.length > 0 && !(await Promise.all(answers)).includes(true))
    return [
      fail(id, `${names}, which does not accept connections.`, 'Start the datastore, or correct datastore-endpoint.'),
    ];
  const token = hasToken ? '' : `, together with ${join(dataDir, 'server/token')}, which is required to decrypt it`;
  const message = `k3s stores the cluster in ${description}. Slipway's backups do not include it, and an uninstall does not delete it.`;
  return [warn(id, message, `Back it up with its own tools${token}.`)];
}

/** Lists what removing k3s means for an external datastore, which is always kept. */
export function datastoreAtRemoval({ dataDir, keepData }: Settings): { removes: string[]; keeps: string[] } {
  const datastore = installedRole() && externalDatastore(dataDir);
  if (!datastore) return { removes: [], keeps: [] };
  const token = join(dataDir, 'server/token');
  const losesToken = !datastore.hasToken && existsSync(token);
  if (losesToken && keepData) {
    throw usageError(
      'bad-setting',
      `Only ${token} can decrypt ${datastore.description}, and that file would be deleted with k3s. Nothing was changed.`,
      `Copy that file to /etc/rancher/k3s/token, set token-file to the copy next to datastore-endpoint, and run the same command.`,
    );
  }
  return {
    removes: losesToken ? [`${token}, without which no k3s can decrypt that datastore again`] : [],
    keeps: [`${datastore.description}, with all of the cluster's objects`],
  };
}
