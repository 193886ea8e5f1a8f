import { BACKUP_TIMEOUT_MS, createBackup, serverWithData } from '../../backup/create.ts';
import { datastoreKind } from '../../backup/datastore.ts';
import type { Backup } from '../../backup/format.ts';
import { CLUSTER_STARTED } from '../../distros/distro.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { outputFile } from '../../host/output-file.ts';
import { describeCluster, type Target } from '../../target/target.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { awaken } from '../install/prepare.ts';
import { fold } from '../output/streams.ts';
import type { Session } from '../session.ts';
import { findTarget } from '../target/target.ts';

export async function run(session: Session): Promise<void> {
  const found = await findTarget(session);
  const { settings } = found;
  const { withVolumes, dryRun, yes, force } = settings;
  const { path, owner } = await outputFile(settings, 'backup');
  if (!(await serverWithData(found))) acceptAgentOnly(session, found);
  if (withVolumes) {
    session.note("This host's pods stop while their volumes are copied, and then start again.");
    if (session.interactive && !yes && !force && !dryRun) await session.confirm('Go ahead?');
  }

  const target = (await isEtcdLeftStopped(found)) ? await awaken(session, found) : found;
  let backup: Backup | undefined;
  const step: Step = {
    id: 'backup.write',
    title: `Back up to ${path}, and read it back`,
    timeoutMs: BACKUP_TIMEOUT_MS,
    inspect: async () => 'needed',
    async apply(context) {
      backup = await createBackup(target, path, { withVolumes, owner }, context);
    },
  };
  await session.run([step]);
  if (!backup) return session.say(`\n${DRY_RUN_OVER}`);

  const { k3s, identity } = backup;
  session.result.backup = { path, k3s: k3s?.version, datastore: k3s?.datastore, volumes: k3s?.volumeFolders ?? [] };
  const contents = [
    k3s && `the datastore (${k3s.datastore}) and token of k3s ${k3s.version}`,
    'the settings',
    identity && "the agent's identity",
    ...(k3s?.volumeFolders ?? []).map((folder) => `the volumes in ${folder}`),
  ];
  const caution = k3s ? ' It opens every secret of the cluster: keep it private, and on another machine.' : '';
  const lacks = k3s && !withVolumes ? ' It holds no volumes; --with-volumes adds them.' : '';
  session.say(`\n${fold('stdout', `${path} holds ${contents.filter(Boolean).join(', ')}.${lacks}${caution}`, 0)}`);
}

/** As by a backup that was killed. Only a running etcd gives a snapshot, whereas SQLite is copied first and started then. */
async function isEtcdLeftStopped(target: Target): Promise<boolean> {
  const site = await serverWithData(target);
  return !!site?.receipt.isUnfinished(CLUSTER_STARTED) && (await datastoreKind(target.settings.dataDir)) === 'etcd';
}

function acceptAgentOnly(session: Session, target: Target): void {
  const { local, receipt, previous, settings } = target;
  if (receipt.cluster.role === 'worker' || (local ? local.state === 'absent' : !previous.agentImage)) {
    throw new SlipwayError('nothing-to-back-up', 'Neither a server nor a PipeOps agent is here.', {
      fix: 'Run it on a k3s server, or name the cluster with --context.',
    });
  }
  const reason = `The datastore of ${describeCluster(target)} is not one that Slipway can copy`;
  if (settings.withVolumes)
    throw usageError('bad-setting', `${reason}, and volumes are of no use without it.`, 'Leave out --with-volumes.');
  session.warn(`${reason}, so this backup holds only the settings and the agent's identity.`);
}
