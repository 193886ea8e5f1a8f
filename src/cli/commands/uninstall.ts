import { removeKubectlSteps } from '../../distros/user-kubectl.ts';
import { EXIT, SlipwayError } from '../../engine/errors.ts';
import { combine as inOrder } from '../../engine/removal.ts';
import { after } from '../../engine/step.ts';
import { describeCluster, type Target } from '../../target/target.ts';
import { clusterRemoval, hostRemoval, mayDeleteCluster } from '../../uninstall/cluster.ts';
import { updateRecordsStep, workloadRemoval } from '../../uninstall/workloads.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { uninstallOnHost } from '../forms/on-host.ts';
import { fold } from '../output/streams.ts';
import type { Session } from '../session.ts';
import { findInstallation } from '../uninstall/find.ts';
import { combine, confirmRemoval, fromPlan, type Removal, withExitCode } from '../uninstall/removal.ts';

const WAKE_WITHIN_MS = 90_000;

export async function run(session: Session): Promise<void> {
  if (await uninstallOnHost(session)) return;
  const target = await findInstallation(session).catch((error) => {
    throw error.code?.startsWith?.('cluster-') ? withExitCode(error, EXIT.appRemoval) : error;
  });
  if (!target) return session.say('Nothing to remove: Slipway knows of no cluster or agent here.');
  await uninstall(session, target);
}

export async function uninstall(session: Session, target: Target): Promise<void> {
  const { dryRun, keepData, uninstallCluster } = target.settings;
  const deletesCluster = uninstallCluster && (await mayDeleteCluster(target, session.signal));
  let removal = await plan(session, target, deletesCluster);
  await confirmRemoval(session, removal);
  if (deletesCluster && keepData && !dryRun && (await wake(session, target)))
    removal = await plan(session, target, true);

  // A cluster that is about to go needs no lease, and could not give it back.
  const { failures } = await session.attempt(removal.steps, {
    receipt: target.receipt,
    cluster: deletesCluster ? undefined : target.cluster,
  });
  const [failure] = failures;
  if (failure)
    throw withExitCode(
      failure.error,
      deletesCluster || failure.id.startsWith('undo.') ? EXIT.clusterRemoval : EXIT.appRemoval,
    );
  session.say(dryRun ? `\n${DRY_RUN_OVER}` : `\n${fold('stdout', outcome(target, removal, deletesCluster), 0)}`);
}

async function plan(session: Session, target: Target, deletesCluster: boolean): Promise<Removal> {
  const { local, settings, apiReachable, receipt } = target;
  const { signal } = session;
  if (deletesCluster) return fromPlan(inOrder(await clusterRemoval(target, signal), await hostRemoval(target)));
  if (local?.state === 'absent') return settings.uninstallCluster ? fromPlan(await hostRemoval(target)) : combine();
  const notOurs = {
    stays: settings.uninstallCluster ? [`${describeCluster(target)}, which Slipway did not make`] : [],
  };
  if (receipt.cluster.role === 'worker') {
    return combine(notOurs, {
      stays: settings.uninstallCluster ? [] : ['k3s on this worker; --uninstall-k3s removes it'],
    });
  }
  if (!apiReachable) {
    throw new SlipwayError(
      'cluster-unreachable',
      `The agent cannot be removed, since ${describeCluster(target)} does not answer.`,
      {
        fix: 'Start the cluster with `slipway install` and run the same command; or remove it all with --uninstall-cluster.',
        exitCode: EXIT.appRemoval,
      },
    );
  }
  const workloads = await workloadRemoval(target, settings.uninstallCluster ? 'cluster' : 'app', signal);
  // A cluster on this host keeps its kubectl for as long as it stays.
  const kubectl = target.local ? [] : await removeKubectlSteps(receipt);
  const removes = kubectl.map(({ title }) => title.replace(/^Remove /, ''));
  const apps = fromPlan(inOrder(workloads, { removes, plan: [kubectl, updateRecordsStep(target)] }));
  const host = fromPlan(settings.uninstallCluster ? await hostRemoval(target) : inOrder());
  return combine(apps, notOurs, { ...host, steps: after(['remove.*', 'records.update'], host.steps) });
}

/** A cluster that is only stopped, or slow, knows more of its volumes than their folders tell. */
async function wake(session: Session, target: Target): Promise<boolean> {
  const { local, receipt, cluster } = target;
  const { readKept } = await import('../../kept-data/kept-store.ts');
  if (!local || local.state === 'absent' || target.apiReachable || receipt.cluster.role === 'worker') return false;
  // One of several servers that is started joins etcd again, and its removal could then cost the others their quorum.
  const isOneOfSeveral = !!target.previous.server || session.command.startsWith('fleet');
  if (isOneOfSeveral || (await readKept(local.site.key))) return false;
  // k3s starts from the files that it has, and those that were given for them may be gone.
  const asItIs =
    cluster.type === 'k3s'
      ? { ...local.site.settings, caFile: undefined, distroConfig: undefined }
      : local.site.settings;
  const { wakingSteps } = await import('../../distros/readiness.ts');
  const steps = wakingSteps(local.distro, { ...local.site, settings: asItIs }, cluster).map((step) => ({
    ...step,
    timeoutMs: WAKE_WITHIN_MS,
  }));
  target.apiReachable = (await session.attempt(steps, { receipt })).failures.length === 0;
  return target.apiReachable;
}

function outcome({ settings, receipt, previous }: Target, { goes }: Removal, deletesCluster: boolean): string {
  if (goes.length === 0) return 'Nothing to remove.';
  const worker = deletesCluster && receipt.cluster.role === 'worker';
  const hadJoined = worker || (deletesCluster && !!previous.server);
  return [
    'Removed.',
    settings.keepData &&
      `The data is kept, and the next ${worker ? 'join' : 'install'} takes it up again. See \`slipway data list\`.`,
    hadJoined && `If this machine is not coming back, run \`kubectl delete node ${settings.nodeName}\` on a server.`,
    !hadJoined &&
      !settings.keepData &&
      'The agent does not deregister: delete the cluster in the PipeOps dashboard too.',
  ]
    .filter(Boolean)
    .join(' ');
}
