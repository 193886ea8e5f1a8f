import { CLUSTER_DELETED, MADE_CLUSTER } from '../distros/distro.ts';
import { findEntry } from '../distros/journal.ts';
import { apiStep } from '../distros/readiness.ts';
import { removeKubectlSteps } from '../distros/user-kubectl.ts';
import { type Caller, withIntent, withOverrides } from '../engine/caller.ts';
import { codeOf, EXIT, SlipwayError, withEvidence, withExitCode } from '../engine/errors.ts';
import { combine, type Removal, stepsOf } from '../engine/plan.ts';
import { isRoot } from '../host/paths.ts';
import { isAboutHostAgent, locate, noteUninstallStep, refuseOtherAccounts } from '../target/known.ts';
import { findRemovalTarget, openTarget, reopenTarget } from '../target/open.ts';
import { K3S } from '../target/select.ts';
import { commandForTarget, commandOn, describeCluster, needsStarting, type Target } from '../target/target.ts';
import { clusterRemoval, hostRemoval, mayDeleteCluster, otherNodes } from '../uninstall/cluster.ts';
import { timerRemoval } from '../uninstall/timers.ts';
import { updateRecordsStep, workloadRemoval } from '../uninstall/workloads.ts';
import { type Action, changing, type NextCommand, type Report } from './action.ts';

const START_WITHIN_MS = 90_000;

function toRemove(caller: Caller): Caller {
  const { uninstallCluster, keepData } = caller.settings;
  return withIntent(caller, uninstallCluster ? (keepData ? 'keep' : 'erase') : 'uninstall');
}

export async function run(given: Caller): Promise<Action | Report> {
  const caller = toRemove(given);
  if (!(await isAboutHostAgent(caller))) return uninstallFound(caller);
  const action = await (await import('./host-agent.ts')).uninstall(caller);
  // If this host also has a cluster, the uninstall continues with that cluster.
  if (caller.overrides.agentVia || !(await locate(caller.settings))) return action;
  return { ...action, report: undefined, next: () => uninstallFound(caller) };
}

/** Removes a fleet host. The API is not used, because that would change volumes that the other servers still use. */
export async function leaveFleet(given: Caller): Promise<Action> {
  const caller = toRemove(withOverrides(given, { ...given.overrides, uninstallCluster: true }));
  return removalAction(caller, { ...(await openTarget(caller, K3S)), apiReachable: false });
}

async function uninstallFound(caller: Caller): Promise<Action | Report> {
  const { target, traces } = await findRemovalTarget(caller).catch((error) => {
    throw codeOf(error)?.startsWith('cluster-') ? withExitCode(error, EXIT.appRemoval) : error;
  });
  if (target) return uninstall(caller, target);
  // If this user repeats their own uninstall, there is nothing left to do, and the command succeeds.
  if (!traces?.uninstalled?.name)
    await refuseOtherAccounts().catch((error) => Promise.reject(withExitCode(error, EXIT.appRemoval)));
  const context = traces?.currentContext;
  return {
    text: [
      'Nothing to remove: Slipway has no record of a cluster or an agent here.',
      traces?.isKnownToOtherAccount &&
        `Another user account has one: run the same command ${isRoot() ? 'without' : 'with'} sudo.`,
      context && `Your kubectl context ${context} was not changed. To uninstall from it, pass --context ${context}.`,
    ],
  };
}

/**
 * With --keep-data, a stopped cluster is started first, because its API has details of the volumes that cannot be
 * derived from their directories.
 */
export async function uninstall(caller: Caller, target: Target): Promise<Action> {
  const { local, settings, cluster, previous } = target;
  const action = await removalAction(caller, target);
  const savesClaims = settings.keepData && settings.uninstallCluster && !settings.dryRun && needsStarting(target);
  // One of several servers would rejoin etcd when it starts, and removing it could then break the quorum of the others.
  if (!local || !savesClaims || previous.server || !(await mayDeleteCluster(target, caller.signal))) return action;
  // A cluster must also not start if it is partly restored or deleted, or if its volumes may have been moved.
  if (findEntry(target.receipt, 'restore')?.stage === 'replacing') return action;
  if (local.kept && (cluster.type === 'k3s' || target.receipt.isUnfinished(CLUSTER_DELETED))) return action;

  // k3s starts from its installed files. The files that the user originally passed may no longer exist.
  const startSettings = cluster.type === 'k3s' ? { ...settings, caFile: undefined, distroConfig: undefined } : settings;
  const start = [local.distro.create({ ...local.site, settings: startSettings }).start, apiStep(local.site, cluster)];
  let hasStarted = true;
  return {
    ...action,
    plan: start.map((step) => ({ ...step, timeoutMs: START_WITHIN_MS })),
    report: undefined,
    async onFailure(error) {
      hasStarted = false;
      return caller.signal.aborted ? error : undefined;
    },
    async next() {
      const rest = hasStarted ? await removalAction(caller, await reopenTarget(caller, local)) : action;
      return { ...rest, isAgreed: rest.removes?.every((item) => action.removes?.includes(item)) };
    },
  };
}

async function removalAction(caller: Caller, target: Target): Promise<Action> {
  const { local, settings, cluster, receipt } = target;
  const { uninstallCluster } = settings;
  const deletesCluster = uninstallCluster && (await mayDeleteCluster(target, caller.signal));
  const inCluster = await (deletesCluster ? clusterRemoval(target, caller.signal) : fromCluster(target, caller.signal));
  const isForeignWorker = receipt.cluster.role === 'worker' && !deletesCluster && local?.state !== 'absent';
  const onHost = local && uninstallCluster && !isForeignWorker ? await hostRemoval(target) : combine();
  const others = deletesCluster ? await otherNodes(target, caller.signal) : undefined;
  const timers = await timerRemoval(target);
  const { removes, keeps } = combine(inCluster, timers, onHost, { keeps: others?.keeps });
  const keepsRecord = local && cluster.capabilities.ours && !uninstallCluster;
  const isRecorded = !keepsRecord && (removes.length > 0 || receipt.state !== 'new');
  const note = noteUninstallStep({ ...receipt.cluster, context: cluster.access.context });
  const hostSteps = stepsOf(onHost.plan).map(({ id }) => id);
  return {
    ...changing(target),
    // A cluster that is about to be deleted needs no Lease, and the Lease could not be released afterwards.
    cluster: deletesCluster ? undefined : cluster,
    findings: others?.findings,
    removes,
    keeps,
    nextCommands: commandsAfter(target, deletesCluster),
    plan: [isRecorded && note, timers.plan, inCluster.plan, timers.last, onHost.plan],
    async onFailure(error, { failures }) {
      const isOfCluster = deletesCluster || hostSteps.includes(failures[0]?.id ?? '');
      return withExitCode(error, isOfCluster ? EXIT.clusterRemoval : EXIT.appRemoval);
    },
    report: async () => ({
      text: [
        `\n${removes.length > 0 ? describeOutcome(target, deletesCluster) : 'Nothing to remove.'}`,
        others?.advice,
      ],
    }),
  };
}

/** What is removed from a cluster that is itself kept. */
async function fromCluster(target: Target, signal: AbortSignal): Promise<Removal> {
  const { local, settings, previous, receipt, apiReachable, apiError } = target;
  if (local?.state === 'absent') return combine();
  const keeps = settings.uninstallCluster ? [`${describeCluster(target)}, which Slipway did not create`] : [];
  if (receipt.cluster.role === 'worker')
    return combine({ keeps: settings.uninstallCluster ? keeps : ['k3s on this worker; --uninstall-k3s removes it'] });
  if (local && !apiReachable) {
    const removeAll = commandOn(local, 'uninstall', '--uninstall-cluster');
    const isDown = !apiError || apiError.code === 'cluster-unreachable';
    // The cluster's UID is recorded before anything is deployed, so without a UID there is nothing to remove.
    const hasNothingDeployed = receipt.made(MADE_CLUSTER).length > 0 && !receipt.cluster.uid && !previous.server;
    if (hasNothingDeployed && !settings.uninstallCluster)
      return combine({
        keeps: [`${describeCluster(target)}, whose install did not finish; \`${removeAll}\` removes it`],
      });
    if (!isDown) throw withExitCode(apiError, EXIT.appRemoval);
    const orRemove = (await mayDeleteCluster(target, signal))
      ? `; or delete the whole cluster with \`${removeAll}\``
      : '';
    throw new SlipwayError(
      'cluster-unreachable',
      `${previous.agent === false ? 'Nothing can' : 'The agent cannot'} be removed, since ${describeCluster(target)} is unreachable.`,
      {
        evidence: apiError && withEvidence(apiError),
        fix: `Start the cluster with \`${commandOn(local, 'start')}\` and run the same command${orRemove}.`,
        exitCode: EXIT.appRemoval,
      },
    );
  }
  // For a cluster on this host, kubectl is kept until the cluster is deleted.
  const kubectl = local ? [] : await removeKubectlSteps(receipt);
  return combine(
    await workloadRemoval(target, settings.uninstallCluster ? 'cluster' : 'app', signal),
    { removes: kubectl.map(({ title }) => title.replace(/^Remove /, '')), plan: kubectl },
    { keeps, plan: updateRecordsStep(target) },
  );
}

function commandsAfter(target: Target, deletesCluster: boolean): NextCommand[] {
  const { settings, receipt, cluster, local } = target;
  const commands: (NextCommand | false)[] = [
    settings.keepData && ['slipway data list', 'Show the kept data'],
    receipt.cluster.role === 'worker'
      ? ['slipway list', 'Show the clusters on this host']
      : [commandForTarget(target, 'install'), 'Install again'],
    !deletesCluster &&
      !!local &&
      local.state !== 'absent' &&
      cluster.capabilities.ours && [commandOn(local, 'uninstall', '--uninstall-cluster'), 'Delete the cluster too'],
  ];
  return commands.filter((command) => !!command);
}

function describeOutcome({ settings, receipt, previous }: Target, deletesCluster: boolean): string {
  const { keepData, nodeName } = settings;
  const wasWorker = deletesCluster && receipt.cluster.role === 'worker';
  const hadJoined = wasWorker || (deletesCluster && !!previous.server);
  return [
    'Removed.',
    keepData && `The data is kept, and the next ${wasWorker ? 'join' : 'install'} reattaches it.`,
    hadJoined &&
      `If this machine will not rejoin the cluster, run \`slipway remove-node ${nodeName}\` on a server, unless you have already.`,
    !hadJoined &&
      !keepData &&
      previous.agent !== false &&
      !!previous.agentImage &&
      'The agent does not deregister: delete the cluster in the PipeOps dashboard too.',
  ]
    .filter(Boolean)
    .join(' ');
}
