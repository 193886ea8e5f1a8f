import { copyFile, readdir, readFile, rename } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { CLUSTER_STARTED, type LocalCluster } from '../../distros/distro.ts';
import { closeRestore, RESTORE_PLACED, type RestoreEntry, restoreStaging, writeEntry } from '../../distros/journal.ts';
import { registriesText } from '../../distros/k3s/config.ts';
import { flagsOf, optionsInForce, secretIn } from '../../distros/k3s/in-force.ts';
import { binary, installedRole, REGISTRIES, serviceFile, USERS_REGISTRIES } from '../../distros/k3s/layout.ts';
import { scriptEnvironment } from '../../distros/k3s/script-environment.ts';
import { holdAtBoot, releaseAtBoot } from '../../distros/k3s/service.ts';
import { stopServer } from '../../distros/k3s/stop.ts';
import { withTimeout } from '../../engine/async.ts';
import { type Activity, rawOutput, type Step } from '../../engine/plan.ts';
import { timeStamp } from '../../engine/values.ts';
import { removeTree } from '../../host/delete.ts';
import { run } from '../../host/exec.ts';
import { exists, ifPresent, makeDirectory, putFiles, readText, writeAtomically } from '../../host/files.ts';
import { flushFileSystems } from '../../host/move.ts';
import { cacheDirectory } from '../../host/paths.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { BACKUP_TIMEOUT_MS, NODE_PASSWORD } from '../create.ts';
import { datastoreDirectory, replaceDatastore, SQLITE_FILES } from '../datastore.ts';
import { unzipSnapshot } from '../etcd-snapshot.ts';
import { caHashOf, type K3sBackup, MEMBERS } from '../format.ts';
import type { BackupSource } from '../source.ts';
import { moveVolumesIn, SET_ASIDE, unpackVolumes } from '../volumes.ts';
import { placeRestoredOptions } from './options.ts';

/** The release may run after an interruption, so it cannot use the step's own signal. */
const RELEASE_WITHIN_MS = 4_000;

export interface RestoreHost {
  /** The host has a cluster, whose changes since the backup will be undone. */
  replaces: boolean;
  /** The k3s version that the host had before this run. */
  version?: string;
  interrupted?: RestoreEntry;
}

/** The steps from a verified backup to a stopped k3s with the restored data. A rerun repeats all of them. */
export function dataSteps(
  site: LocalCluster,
  source: BackupSource,
  k3s: K3sBackup,
  { replaces, version, interrupted }: RestoreHost,
): Record<'note' | 'unpack' | 'stop' | 'configure' | 'place', Step> {
  const { receipt, settings } = site;
  const { backup, token = '' } = source;
  const directories = k3s.volumeFolders ?? [];
  const isNewHost = !installedRole();
  const stamp = timeStamp();
  const wasHalfDone = !!interrupted && interrupted.stage !== 'unpacking';
  const reach = (stage: RestoreEntry['stage']): Promise<void> =>
    writeEntry(receipt, 'restore', {
      stage,
      ...source.origin,
      caHash: caHashOf(token),
      ontoFreshHost: replaces ? undefined : backup.createdAt,
      volumeFolders: directories,
    });
  return {
    note: {
      id: 'restore.note',
      title: 'Record that a restore has started',
      kind: 'record',
      apply: () => reach(wasHalfDone ? interrupted.stage : 'unpacking'),
    },
    unpack: {
      timeoutMs: BACKUP_TIMEOUT_MS,
      id: 'restore.unpack',
      title: 'Unpack the backup',
      async apply(context) {
        const { signal } = context;
        await removeTree(restoreStaging(), 'own');
        await makeDirectory(cacheDirectory());
        await source.unpack(restoreStaging(), signal);
        await unzipSnapshot(restoreStaging(MEMBERS.datastore), signal);
        await unpackAllVolumes(source, context);
        if (isNewHost) await reach('replacing');
      },
    },
    stop: {
      id: 'restore.stop',
      title: 'Stop k3s and its pods',
      restarts: 'node',
      inspect: async () => (isNewHost ? 'done' : 'needed'),
      async apply(context) {
        await holdAtBoot(receipt, context.signal);
        await stopServer(site, { pods: true }, context);
        await reach('replacing');
      },
    },
    configure: {
      id: 'restore.config',
      title: "Restore k3s's options",
      inspect: async () => (isNewHost ? 'needed' : { skip: 'this host keeps its own options' }),
      async apply() {
        await placeRestoredOptions(k3s, resolveSettings({}, backup.settings));
        if (!(await exists(USERS_REGISTRIES))) await placeIfThere(MEMBERS.registries, USERS_REGISTRIES);
        // The merged copy was written before the user's registries file was restored.
        await putFiles({ [REGISTRIES]: registriesText(settings) });
      },
    },
    place: {
      timeoutMs: BACKUP_TIMEOUT_MS,
      id: RESTORE_PLACED,
      title: `Restore the datastore${directories.length > 0 ? ' and the volumes' : ''}`,
      async apply(context) {
        await receipt.begin(CLUSTER_STARTED);
        // On a new host, k3s's install script has only just enabled the service.
        await holdAtBoot(receipt, context.signal);
        const server = join(settings.dataDir, 'server');
        const password = await readText(NODE_PASSWORD);
        const place = async (): Promise<void> => {
          await writeAtomically(join(server, 'token'), `${token}\n`);
          // The datastore accepts this node name only with this password.
          if (backup.settings.nodeName === settings.nodeName) await placeIfThere(MEMBERS.nodePassword, NODE_PASSWORD);
          await (k3s.datastore === 'etcd' ? resetEtcd(site, token, context) : placeSqlite(settings.dataDir));
        };
        const onRollback = async (): Promise<void> => {
          if (password && password !== (await readText(NODE_PASSWORD))) await writeAtomically(NODE_PASSWORD, password);
          // The host has its own cluster again, and the backup of another cluster must not replace it. The restore is
          // closed only if the host also still has the k3s version that wrote that datastore.
          if (wasHalfDone || version !== k3s.version) return;
          await releaseAtBoot(receipt, 'server', withTimeout(RELEASE_WITHIN_MS));
          await closeRestore(receipt);
        };
        await replaceDatastore({ server, aside: join(server, `${SET_ASIDE}-${stamp}`), place, onRollback }, context);
        for (const directory of directories)
          await moveVolumesIn(directory, stamp, (text) => context.warn('restore.volumes', text));
        await flushFileSystems([server, '/etc', ...directories], context.signal);
        await reach('placed');
      },
    },
  };
}

export async function unpackAllVolumes(source: BackupSource, activity: Activity): Promise<void> {
  for (const [index, directory] of (source.volumeFolders ?? []).entries())
    await unpackVolumes(
      directory,
      (into) => source.extractVolumes(index, restoreStaging(), into, activity),
      activity.signal,
    );
}

async function placeIfThere(member: string, path: string): Promise<void> {
  const content = await ifPresent(readFile(restoreStaging(member)));
  if (content) await writeAtomically(path, content);
}

/**
 * The write-ahead log is restored first and the database last, by a rename, so that k3s never finds a partial
 * datastore.
 */
async function placeSqlite(dataDir: string): Promise<void> {
  for (const name of SQLITE_FILES.toReversed()) {
    const [copy, file] = [restoreStaging(join(MEMBERS.datastore, name)), join(datastoreDirectory(dataDir), name)];
    if (!(await exists(copy))) continue;
    await copyFile(copy, `${file}.new`);
    await rename(`${file}.new`, file);
  }
}

/** The run that resets etcd also needs the options that are only in the service's command line. */
export function flagsForReset(service: string): string[] {
  return [...flagsOf(service)].flatMap(([name, values]) =>
    values.filter((value) => name !== 'server' && !secretIn(name, value)).map((value) => `--${name}=${value}`),
  );
}

async function resetEtcd(site: LocalCluster, token: string, { signal, progress }: Activity): Promise<void> {
  const [snapshot = ''] = await readdir(restoreStaging(MEMBERS.datastore));
  const options = await optionsInForce();
  const argv = [
    ...[binary(), 'server', '--cluster-reset', `--data-dir=${site.settings.dataDir}`],
    `--cluster-reset-restore-path=${restoreStaging(join(MEMBERS.datastore, basename(snapshot)))}`,
    ...flagsForReset((await readText(serviceFile('server'))) ?? ''),
    ...(options.has('server') ? ['--server='] : []),
    ...(options.has('etcd-s3') ? ['--etcd-s3=false'] : []),
  ];
  await run(argv, { signal, onLine: rawOutput({ progress }), env: { ...scriptEnvironment(site), K3S_TOKEN: token } });
}
