import { BACKUP_TIMEOUT_MS, createBackup, serverWithData } from '../backup/create.ts';
import { datastoreKind } from '../backup/datastore.ts';
import type { Backup } from '../backup/format.ts';
import { CLUSTER_STARTED } from '../distros/distro.ts';
import type { Caller } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { outputFile } from '../host/archive.ts';
import { findTarget } from '../target/open.ts';
import { describeCluster, describeTarget, needsStarting, type Target } from '../target/target.ts';
import type { Action, Report } from './action.ts';
import { startFirst } from './install-steps.ts';
import { recoveryOf } from './recovery.ts';

export async function run(caller: Caller): Promise<Action> {
  const found = await findTarget(caller);
  const { withVolumes, dryRun, dataDir } = found.settings;
  const { path, owner } = await outputFile(found.settings, 'backup');
  const server = await serverWithData(found);
  if (!server) acceptAgentOnly(caller, found);

  const backUp = async (target: Target): Promise<Action> => {
    let backup: Backup;
    return {
      target: describeTarget(target),
      settings: target.settings,
      recovery: recoveryOf(target.receipt, target.transactions),
      overview: [withVolumes && "This host's pods stop while their volumes are copied, and then start again."],
      consent: withVolumes ? {} : undefined,
      plan: {
        id: 'backup.write',
        title: `Back up to ${path}, and read it back`,
        timeoutMs: BACKUP_TIMEOUT_MS,
        async apply(context) {
          backup = await createBackup(target, path, { withVolumes, owner }, context);
        },
      },
      report: async () => backupReport(path, backup, withVolumes),
    };
  };
  // A killed backup leaves k3s stopped. Only a running etcd gives a snapshot, whereas SQLite can be copied as it lies.
  const isEtcdLeftStopped = server?.receipt.isUnfinished(CLUSTER_STARTED) && (await datastoreKind(dataDir)) === 'etcd';
  return isEtcdLeftStopped && needsStarting(found) && !dryRun ? startFirst(caller, found, backUp) : backUp(found);
}

function backupReport(path: string, { k3s, identity }: Backup, withVolumes: boolean): Report {
  const volumes = k3s?.volumeFolders ?? [];
  const contents = [
    k3s && `the datastore (${k3s.datastore}) and token of k3s ${k3s.version}`,
    'the settings',
    identity && "the agent's identity",
    ...volumes.map((folder) => `the volumes in ${folder}`),
  ];
  const caution = k3s ? ' It opens every secret of the cluster: keep it private, and on another machine.' : '';
  const lacks = k3s && !withVolumes ? ' It holds no volumes; --with-volumes adds them.' : '';
  return {
    json: { backup: { path, k3s: k3s?.version, datastore: k3s?.datastore, volumes } },
    text: [`\n${path} holds ${contents.filter(Boolean).join(', ')}.${lacks}${caution}`],
  };
}

function acceptAgentOnly({ warn }: Caller, target: Target): void {
  const { local, receipt, previous, settings } = target;
  if (receipt.cluster.role === 'worker' || (local ? local.state === 'absent' : !previous.agentImage)) {
    throw new SlipwayError('nothing-to-back-up', 'Neither a server nor a PipeOps agent is here.', {
      fix: 'Run it on a k3s server, or name the cluster with --context.',
    });
  }
  const reason = `The datastore of ${describeCluster(target)} is not one that Slipway can copy`;
  if (settings.withVolumes)
    throw usageError('bad-setting', `${reason}, and volumes are of no use without it.`, 'Leave out --with-volumes.');
  warn(`${reason}, so this backup holds only the settings and the agent's identity.`);
}
