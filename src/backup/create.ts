import { readdir } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { readIdentity, recordedIdentity } from '../agent/identity.ts';
import { CLUSTER_STARTED, type LocalCluster } from '../distros/distro.ts';
import { backupStaging } from '../distros/journal.ts';
import { usersRegistries } from '../distros/k3s/config.ts';
import { externalDatastore } from '../distros/k3s/external-datastore.ts';
import { installedVersion, optionsInForce } from '../distros/k3s/in-force.ts';
import { installedRole, NODE_IDENTITY_DIRECTORY } from '../distros/k3s/layout.ts';
import { readSources } from '../distros/k3s/option-sources.ts';
import { whileStopped } from '../distros/k3s/stop.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { VERSION } from '../engine/version.ts';
import { listMembers, type Member, writeArchive } from '../host/archive.ts';
import { removeTree } from '../host/delete.ts';
import type { User } from '../host/facts/types.ts';
import { exists, makeDirectory, readText, syncPath } from '../host/files.ts';
import { toRemember } from '../settings/resolve.ts';
import { k3sSite, type Target } from '../target/target.ts';
import { closeBackup, openBackup } from './clean-up.ts';
import { copyIdleSqlite, copyLiveSqlite, copyStoppedSqlite, datastoreKind } from './datastore.ts';
import { snapshotEtcd } from './etcd-snapshot.ts';
import { BACKUP_FORMAT, type Backup, type K3sBackup, MEMBERS, verifyBackup } from './format.ts';
import type { Freeze } from './freeze.ts';
import { nodeVolumes } from './node-volumes.ts';
import { copyVolumes } from './volume-copy.ts';
import { packVolumes } from './volumes.ts';

export const BACKUP_TIMEOUT_MS = 12 * 3_600_000;
export const NODE_PASSWORD = join(NODE_IDENTITY_DIRECTORY, 'password');
/** gzip's fastest level, because volumes can be large and their data is often already compressed. */
const LEVEL = 1;

interface BackupOptions {
  withVolumes?: boolean;
  owner?: User;
}

/**
 * Returns the server whose datastore is on this host. For any other cluster, only the settings and the identity are
 * backed up.
 */
export async function serverWithData(installation: Target): Promise<LocalCluster | undefined> {
  const site = installedRole() === 'server' ? k3sSite(installation) : undefined;
  return site && (await datastoreKind(site.settings.dataDir)) ? site : undefined;
}

/**
 * The file gets its final name only after it is verified. `installation.settings` must be the settings in effect, not
 * the settings that this run requests.
 */
export async function createBackup(
  installation: Target,
  path: string,
  { withVolumes = false, owner }: BackupOptions,
  activity: Activity,
): Promise<{ backup: Backup; freeze?: Freeze }> {
  const { receipt, settings } = installation;
  const site = await serverWithData(installation);
  try {
    const staging = site && (await openBackup(receipt, { output: path, owner }));
    // A server that cannot be backed up is refused before any pod is frozen.
    if (site && withVolumes) await describeServer(site, installation, activity.signal);
    const { copies, freeze } =
      staging && withVolumes
        ? await copyVolumes(
            await nodeVolumes(installation, activity),
            { staging, limitMs: settings.maxFreeze },
            activity,
          )
        : {};
    const backup = await writeBackup(installation, path, { copies, owner, level: LEVEL }, activity);
    // The user may remove the cluster or power off the host immediately afterwards.
    await syncPath(dirname(path)).catch(() => {});
    return { backup, freeze };
  } finally {
    if (site) await closeBackup(receipt);
  }
}

interface ArchiveOptions {
  /** Each volume directory, with the directory that contains its copy. */
  copies?: { directory: string; copy: string }[];
  owner?: User;
  level: number;
}

/** Writes the archive and verifies it. On a server, call `openBackup` first. */
export async function writeBackup(
  installation: Target,
  path: string,
  { copies, owner, level }: ArchiveOptions,
  activity: Activity,
): Promise<Backup> {
  const { cluster, settings, receipt, apiReachable } = installation;
  const { signal } = activity;
  const identity = apiReachable
    ? await readIdentity(await cluster.kube(signal), settings.namespace)
    : recordedIdentity(receipt);
  const site = await serverWithData(installation);
  const external = k3sSite(installation) && externalDatastore(settings.dataDir);
  if (external) {
    const token = join(settings.dataDir, 'server/token');
    const text = `The cluster's datastore is ${external.description}, which this backup does not contain. Back it up with its own tools, together with ${token}.`;
    activity.warn('k3s.datastore', text);
  }
  for (const { message } of site ? readSources().faults : [])
    activity.warn('k3s.config', `${message} The backup does not contain the options from that file.`);
  const k3s = site && (await describeServer(site, installation, signal));
  const members = site && k3s ? await copyServer(site, k3s, activity) : [];
  for (const [index, { directory, copy }] of (copies ?? []).entries()) {
    activity.progress(`Packing the copy of ${directory}`);
    const file = join(backupStaging(), `${index}.tar`);
    await packVolumes(copy, file, signal);
    members.push({ name: MEMBERS.volumes(index), file });
  }
  const ca = settings.caFile && (await readText(settings.caFile));
  if (ca) members.push({ name: MEMBERS.ca, text: ca });

  activity.progress('Writing the archive');
  const backup: Backup = {
    format: BACKUP_FORMAT,
    slipway: VERSION,
    createdAt: new Date().toISOString(),
    cluster: { type: cluster.type, name: receipt.cluster.name },
    settings: toRemember(settings, 'host'),
    identity,
    k3s: k3s && { ...k3s, volumeFolders: copies?.map(({ directory }) => directory) },
    files: await listMembers(members, signal),
  };
  const manifest = { name: MEMBERS.manifest, text: `${JSON.stringify(backup, null, 2)}\n` };
  const check = (written: string): Promise<unknown> => {
    activity.progress('Verifying the backup');
    return verifyBackup(written, signal);
  };
  await writeArchive(path, [manifest, ...members], { signal, owner, level, check });
  return backup;
}

async function describeServer(
  { settings: { dataDir } }: LocalCluster,
  { cluster, apiReachable }: Target,
  signal: AbortSignal,
): Promise<K3sBackup> {
  const [options, datastore = 'sqlite'] = await Promise.all([optionsInForce(), datastoreKind(dataDir)]);
  // The binary may be newer than the running k3s, and the running version is the one that wrote the data.
  const version = apiReachable ? await (await cluster.kube(signal)).version() : await installedVersion(signal);
  const token = join(dataDir, 'server/token');
  if (!version || !(await exists(token))) throw cannotBackUp(`k3s's binary or ${token} is missing.`);
  if (datastore === 'etcd' && !apiReachable)
    throw cannotBackUp('k3s is unreachable, and etcd must be running to take a snapshot.');
  // The token itself is saved, because another host will not have that file.
  const agentToken = await readText(options.get('agent-token-file')?.at(-1) ?? '');
  if (agentToken) options.set('agent-token', [agentToken.trim()]);
  return { version, datastore, options: Object.fromEntries(options) };
}

async function copyServer(site: LocalCluster, { datastore }: K3sBackup, activity: Activity): Promise<Member[]> {
  const { dataDir } = site.settings;
  const copies = join(backupStaging(), 'datastore');
  await removeTree(copies, 'own');
  await makeDirectory(copies, { mode: 0o700 });
  activity.progress('Copying the datastore');
  if (datastore === 'etcd') await snapshotEtcd(dataDir, copies, activity.signal);
  const isCopied =
    datastore === 'etcd' || (await copyLiveSqlite(dataDir, copies)) || (await copyIdleSqlite(dataDir, copies));
  // A killed backup may have stopped k3s without starting it again.
  if (!isCopied || site.receipt.isUnfinished(CLUSTER_STARTED)) {
    await whileStopped(site, activity, async () => {
      if (!isCopied) await copyStoppedSqlite(dataDir, copies);
    });
  }

  const members: Member[] = [];
  const small = {
    [MEMBERS.token]: join(dataDir, 'server/token'),
    [MEMBERS.nodePassword]: NODE_PASSWORD,
    [MEMBERS.registries]: usersRegistries(site.settings),
  };
  for (const [name, file] of Object.entries(small)) if (await exists(file)) members.push({ name, file });
  for (const name of await readdir(copies))
    members.push({ name: `${MEMBERS.datastore}/${name}`, file: join(copies, name) });
  if (!members.some(({ name }) => name.startsWith(MEMBERS.datastore))) throw cannotBackUp('k3s wrote no snapshot.');
  return members;
}

function cannotBackUp(reason: string): SlipwayError {
  return new SlipwayError('backup-failed', `No backup was created: ${reason}`, {
    fix: 'Start k3s with `slipway install`, then run the same command.',
  });
}
