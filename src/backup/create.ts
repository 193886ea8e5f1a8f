import { readdir } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { notedIdentity, readIdentity } from '../agent/identity.ts';
import { CLUSTER_STARTED, type LocalCluster } from '../distros/distro.ts';
import { backupStaging, writeEntry } from '../distros/journal.ts';
import { installedVersion, optionsInForce } from '../distros/k3s/in-force.ts';
import { CONFIG_FOLDER, installedRole, NODE_IDENTITY_FOLDER } from '../distros/k3s/layout.ts';
import { whileStopped } from '../distros/k3s/stop.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { VERSION } from '../engine/version.ts';
import { listMembers, type Member, writeArchive } from '../host/archive.ts';
import { removeTree } from '../host/delete.ts';
import type { User } from '../host/facts/types.ts';
import { exists, makeFolder, readText, syncPath } from '../host/files.ts';
import { cacheFolder } from '../host/paths.ts';
import { toRemember } from '../settings/resolve.ts';
import { k3sSite, type Target } from '../target/target.ts';
import { closeBackup } from './clean-up.ts';
import { copyLiveSqlite, copyStoppedSqlite, datastoreKind } from './datastore.ts';
import { snapshotEtcd } from './etcd-snapshot.ts';
import { BACKUP_FORMAT, type Backup, type K3sBackup, MEMBERS, verifyBackup } from './format.ts';
import { packVolumes, volumeFolders } from './volumes.ts';

export const BACKUP_TIMEOUT_MS = 12 * 3_600_000;
export const NODE_PASSWORD = join(NODE_IDENTITY_FOLDER, 'password');
export const USERS_REGISTRIES = join(CONFIG_FOLDER, 'registries.yaml');
/** gzip's fastest: volumes can be large, and their data is often packed already. */
const LEVEL = 1;

interface BackupOptions {
  withVolumes?: boolean;
  owner?: User;
}

/** The server whose datastore lies on this host. Of any other cluster only the settings and the identity are saved. */
export async function serverWithData(installation: Target): Promise<LocalCluster | undefined> {
  const site = installedRole() === 'server' ? k3sSite(installation) : undefined;
  return site && (await datastoreKind(site.settings.dataDir)) ? site : undefined;
}

/** The file gets its name once it has been read back. `installation.settings` are to be those in force, not those that this run asks for. */
export async function createBackup(
  installation: Target,
  path: string,
  { withVolumes = false, owner }: BackupOptions,
  activity: Activity,
): Promise<Backup> {
  const { cluster, settings, receipt, apiReachable } = installation;
  const { signal } = activity;
  const identity = apiReachable
    ? await readIdentity(await cluster.kube(signal), settings.namespace)
    : notedIdentity(receipt);
  const site = await serverWithData(installation);
  const staging = backupStaging();
  try {
    if (site) await writeEntry(receipt, 'backup', { output: path, owner });
    const server = site && (await copyServer(site, installation, staging, withVolumes, activity));
    const ca = settings.caFile && (await readText(settings.caFile));
    const members = [...(server?.members ?? []), ...(ca ? [{ name: MEMBERS.ca, text: ca }] : [])];
    activity.progress('Writing the archive');
    const backup: Backup = {
      format: BACKUP_FORMAT,
      slipway: VERSION,
      createdAt: new Date().toISOString(),
      cluster: { type: cluster.type, name: receipt.cluster.name },
      settings: toRemember(settings, 'host'),
      identity,
      k3s: server?.k3s,
      files: await listMembers(members, signal),
    };
    const manifest = { name: MEMBERS.manifest, text: `${JSON.stringify(backup, null, 2)}\n` };
    const check = (written: string): Promise<unknown> => {
      activity.progress('Reading the backup back');
      return verifyBackup(written, signal);
    };
    await writeArchive(path, [manifest, ...members], { signal, owner, level: LEVEL, check });
    // The user may go on to remove the cluster, or to switch the host off.
    await syncPath(dirname(path)).catch(() => {});
    return backup;
  } finally {
    if (site) await closeBackup(receipt);
  }
}

async function copyServer(
  site: LocalCluster,
  { cluster, apiReachable }: Target,
  staging: string,
  withVolumes: boolean,
  activity: Activity,
): Promise<{ k3s: K3sBackup; members: Member[] }> {
  const { dataDir } = site.settings;
  const { signal } = activity;
  const [options, datastore = 'sqlite'] = await Promise.all([optionsInForce(), datastoreKind(dataDir)]);
  // The binary may be ahead of what runs, and it is what runs that wrote the data.
  const version = apiReachable ? await (await cluster.kube(signal)).version() : await installedVersion(signal);
  const token = join(dataDir, 'server/token');
  if (!version || !(await exists(token))) throw cannotBackUp(`k3s's binary or ${token} is missing.`);
  if (datastore === 'etcd' && !apiReachable)
    throw cannotBackUp('k3s does not answer, and only a running etcd gives a snapshot.');

  const copies = join(staging, 'datastore');
  await removeTree(staging, 'own');
  await makeFolder(cacheFolder());
  await makeFolder(copies, { mode: 0o700 });
  const folders = withVolumes ? await volumeFolders(site, options) : [];
  const packed = folders.map((folder, index) => ({
    folder,
    name: MEMBERS.volumes(index),
    file: join(staging, `${index}.tar`),
  }));
  activity.progress('Copying the datastore');
  if (datastore === 'etcd') await snapshotEtcd(dataDir, copies, signal);
  const isCopied = datastore === 'etcd' || (packed.length === 0 && (await copyLiveSqlite(dataDir, copies)));
  if (!isCopied || packed.length > 0 || site.receipt.isUnfinished(CLUSTER_STARTED)) {
    await whileStopped(site, { pods: packed.length > 0 }, activity, async () => {
      if (!isCopied) await copyStoppedSqlite(dataDir, copies);
      for (const { folder, file } of packed) {
        activity.progress(`Copying ${folder}`);
        await packVolumes(folder, file, signal);
      }
    });
  }

  // Another host will not have that file.
  const agentToken = await readText(options.get('agent-token-file')?.at(-1) ?? '');
  if (agentToken) options.set('agent-token', [agentToken.trim()]);
  const members: Member[] = [];
  const small = {
    [MEMBERS.token]: token,
    [MEMBERS.nodePassword]: NODE_PASSWORD,
    [MEMBERS.registries]: USERS_REGISTRIES,
  };
  for (const [name, file] of Object.entries(small)) if (await exists(file)) members.push({ name, file });
  for (const name of await readdir(copies))
    members.push({ name: `${MEMBERS.datastore}/${name}`, file: join(copies, name) });
  if (!members.some(({ name }) => name.startsWith(MEMBERS.datastore))) throw cannotBackUp('k3s wrote no snapshot.');
  return {
    k3s: { version, datastore, options: Object.fromEntries(options), volumeFolders: withVolumes ? folders : undefined },
    members: [...members, ...packed],
  };
}

function cannotBackUp(reason: string): SlipwayError {
  return new SlipwayError('backup-failed', `No backup was made: ${reason}`, {
    fix: 'Bring k3s up with `slipway install`, then run the same command.',
  });
}
