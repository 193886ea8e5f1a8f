// `stop` and `start`. Neither changes a setting, or anything inside the cluster.

import { readStatus } from '../diagnostics/status.ts';
import { CLUSTER_STARTED } from '../distros/distro.ts';
import { etcdMembers, quorumOf } from '../distros/k3s/join/membership.ts';
import { nodeReadyStep } from '../distros/k3s/join/steps.ts';
import { podProcesses } from '../distros/k3s/stop.ts';
import { apiStep, readyStep } from '../distros/readiness.ts';
import { addEntryStep, userEntries } from '../distros/user-kubeconfig.ts';
import { pollUntil, withTimeout } from '../engine/async.ts';
import type { Caller } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Finding, warn } from '../engine/findings.ts';
import type { Plan, Step } from '../engine/plan.ts';
import { kubeconfigFiles } from '../kube/kubeconfig.ts';
import { isTrue, NODES, PODS, type Pod } from '../kube/objects.ts';
import { waitFor } from '../kube/watch.ts';
import { locateKnown } from '../target/name.ts';
import { openTarget, reopenTarget } from '../target/open.ts';
import { commandOn, describeCluster, requireRunning, type Target } from '../target/target.ts';
import { type Action, changing } from './action.ts';
import { refuseUnfinishedUninstall } from './install-checks.ts';

const REPORT_WITHIN_MS = 60_000;
const SETTLE_WITHIN_MS = 120_000;

type LocalTarget = Target & { local: NonNullable<Target['local']> };

async function findLocalTarget(caller: Caller): Promise<LocalTarget> {
  const ref = await locateKnown(caller.settings);
  const { context, kubeconfig } = caller.settings;
  // A context that the user passed may point to a cluster on this host.
  const target = ref && (ref.type !== 'existing' || context || kubeconfig) ? await openTarget(caller, ref) : undefined;
  if (!target?.local) {
    const message = ref
      ? 'That cluster does not run on this host.'
      : 'Slipway has no record of a cluster on this host.';
    throw new SlipwayError('cluster-not-local', `${message} Only a cluster on this host can be stopped or started.`, {
      fix: "Run the command on the cluster's host. `slipway list` shows the clusters here, and --name selects one.",
    });
  }
  refuseUnfinishedUninstall(target);
  if (target.local.state === 'absent') requireRunning(target.local);
  return target as LocalTarget;
}

function acting(target: LocalTarget, state: string): Omit<Action, 'plan'> {
  const { receipt, cluster, local } = target;
  return {
    ...changing(target),
    // The Lease cannot be acquired before the API responds, or released after the cluster has stopped.
    cluster: undefined,
    // No receipt is created for a container cluster that Slipway has never used.
    receipt: cluster.type === 'k3s' || receipt.state !== 'new' ? receipt : undefined,
    json: { cluster: { type: cluster.type, name: target.settings.name ?? local.site.name, state } },
  };
}

export async function stop(caller: Caller): Promise<Action> {
  const target = await findLocalTarget(caller);
  const { distro, site, state } = target.local;
  const isServing = distro.type === 'k3s' && state === 'running';
  // Pods keep running after a plain `systemctl stop`.
  const endsPods = isServing || (distro.type === 'k3s' && (await podProcesses(target.settings.dataDir)).length > 0);
  return {
    ...acting(target, caller.settings.dryRun ? state : 'stopped'),
    findings: isServing ? await effectOnOthers(target, caller.signal) : [],
    consent: endsPods ? { question: 'Stop k3s, and every pod on this host?' } : undefined,
    plan: distro.stop(site),
    nextCommands: [[commandOn(target.local, 'start'), 'Start it again']],
    report: async () => ({
      text: [
        `\nStopped ${describeCluster(target)}. Its data is kept.`,
        'It stays stopped, even after a reboot, until you start it.',
      ],
    }),
  };
}

async function effectOnOthers(target: Target, signal: AbortSignal): Promise<Finding[]> {
  const { cluster, receipt, settings, apiReachable } = target;
  if (receipt.cluster.role === 'worker') {
    const message = 'This worker is not drained, so its pods move to other nodes only after about five minutes.';
    return [warn('stop.drain', message, `To move them first, run \`kubectl drain ${settings.nodeName}\` on a server.`)];
  }
  const nodes = apiReachable ? await (await cluster.kube(signal)).list(NODES) : [];
  const others = nodes.filter(({ metadata }) => metadata.name !== settings.nodeName);
  const servers = etcdMembers(nodes).length;
  const left = etcdMembers(others).filter((node) => isTrue(node, 'Ready')).length;
  if (servers > 1 && left < quorumOf(servers)) {
    const message = `etcd needs ${quorumOf(servers)} of its ${servers} servers, and ${left} will be left: the whole cluster's API stops.`;
    return [
      warn('stop.quorum', message, 'To recover the cluster, run `slipway start` on the servers at the same time.'),
    ];
  }
  const message = `Only this host stops. The pods on the ${others.length} other ${others.length === 1 ? 'node' : 'nodes'} keep running.`;
  return others.length > 0 ? [warn('stop.nodes', message, 'To stop those too, run `slipway stop` on each.')] : [];
}

export async function start(caller: Caller): Promise<Action> {
  const target = await findLocalTarget(caller);
  const { local, cluster, receipt, settings } = target;
  const { distro, site } = local;
  const isWorker = receipt.cluster.role === 'worker';
  const since = local.state === 'running' ? undefined : Date.now();
  const restarts = !since && distro.type === 'k3s' && receipt.isUnfinished(CLUSTER_STARTED);
  // The kubeconfig entry is updated, because a start can change minikube's port or renew a k3s certificate.
  const hasEntry = userEntries(receipt).some(({ file }) => kubeconfigFiles(site.facts.user.home).includes(file));
  const untilReady: Plan = isWorker
    ? nodeReadyStep(site, 'worker', since ?? 0)
    : [
        apiStep(site, cluster, distro.startWatch),
        hasEntry && addEntryStep(site, distro.kubeconfigPath(site.key)),
        since !== undefined && (await freshStatusStep(target, since, caller.signal)),
        readyStep(site, cluster, distro.startWatch),
        since !== undefined && settleStep(caller, target),
      ];
  const hasPeers = since && distro.type === 'k3s' && !isWorker && (settings.clusterInit || settings.server);
  return {
    ...acting(target, settings.dryRun ? local.state : 'running'),
    overview: [
      !!hasPeers &&
        'With several servers, k3s is ready only when a majority of them are running. Start the other servers too.',
      restarts && 'k3s is running, but it still needs the restart that an interrupted run did not finish.',
    ],
    consent: restarts ? { question: 'Restart k3s?' } : undefined,
    plan: [distro.start(site), untilReady],
    report: async () => ({
      text: [
        since || restarts
          ? `\n${restarts ? 'Restarted' : 'Started'} ${describeCluster(target)}.`
          : '\nThe cluster was already running.',
      ],
    }),
  };
}

/** Until the kubelet reports again, its pods keep the status that they had when the node stopped: running and Ready. */
async function freshStatusStep(
  { local, cluster, settings }: LocalTarget,
  since: number,
  signal: AbortSignal,
): Promise<Plan> {
  const isK3s = cluster.type === 'k3s';
  // Pods keep running after a plain `systemctl stop`, so their status is still correct.
  if (isK3s && (await podProcesses(settings.dataDir)).length > 0) return undefined;
  const untouched = (await local.distro.nodes?.(local.site, signal))?.running ?? [];
  const isStale = ({ spec, status }: Pod): boolean =>
    !untouched.includes(spec?.nodeName ?? '') &&
    // `startedAt` is truncated to whole seconds.
    !!status?.containerStatuses?.some(({ state }) => Date.parse(String(state?.running?.startedAt)) + 1_000 < since);
  return {
    id: 'cluster.pods',
    title: 'Wait for the kubelet to report its pods',
    bookkeeping: true,
    async apply({ signal }) {
      const kube = await cluster.kube(withTimeout(REPORT_WITHIN_MS, signal));
      const fields = isK3s ? `spec.nodeName=${settings.nodeName}` : undefined;
      // The pods of a node that was only paused never get a new start time, so a timeout is not an error.
      await waitFor(kube, PODS, { fields }, (pods) => !pods.some(isStale)).catch(() => signal.throwIfAborted());
    },
  };
}

function settleStep(caller: Caller, { local }: LocalTarget): Step {
  return {
    id: 'cluster.settle',
    title: 'Wait for the workloads that Slipway installed',
    bookkeeping: true,
    async apply({ signal, progress, warn }) {
      const { cluster, settings } = await reopenTarget({ ...caller, warn: () => {} }, local);
      const deadline = withTimeout(SETTLE_WITHIN_MS, signal);
      let waitingFor = 'The API is unreachable.';
      const isSettled = async (): Promise<boolean> => {
        const { findings } = await readStatus(cluster, settings, deadline);
        // A Service gets its endpoints after its pods are ready, so Prometheus must also answer.
        const late = findings.find(
          ({ id, level }) => level === 'fail' && /^(agent$|component\.|monitoring\.targets$)/.test(id),
        );
        waitingFor = late?.message ?? '';
        progress(waitingFor);
        return !late;
      };
      await pollUntil(() => isSettled().catch(() => false), deadline, 1_000).catch(() => {
        signal.throwIfAborted();
        warn('start.unhealthy', `The cluster is running, but \`${commandOn(local, 'status')}\` fails. ${waitingFor}`);
      });
    },
  };
}
