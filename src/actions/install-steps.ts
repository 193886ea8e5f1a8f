// The install steps that do not belong to any single feature.

import { isDeepStrictEqual } from 'node:util';
import { AGENT_NAMESPACES } from '../addons/addon.ts';
import type { AddonPlan } from '../addons/plan.ts';
import { internalNamesStep } from '../agent/internal-names.ts';
import { guardInForce, removeGuardStep } from '../agent/monitoring-guard.ts';
import { rollout } from '../agent/rollout.ts';
import { clusterDriver } from '../agent/runtimes/cluster.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { apiStep } from '../distros/readiness.ts';
import { kubectlSteps } from '../distros/user-kubectl.ts';
import { withTimeout } from '../engine/async.ts';
import type { Caller } from '../engine/caller.ts';
import { doneIf, type Plan, parallel, type Step } from '../engine/plan.ts';
import { verifyKeptData } from '../kept-data/fingerprint.ts';
import { hasKeptData, resumeInClusterStep } from '../kept-data/in-cluster.ts';
import { putBackStep, reattachStep } from '../kept-data/reattach.ts';
import { setAsideStep } from '../kept-data/set-aside.ts';
import { isReattached } from '../kept-data/survey.ts';
import { toRemember } from '../settings/resolve.ts';
import { forgetUninstall } from '../target/known.ts';
import { reopenTarget } from '../target/open.ts';
import type { Target } from '../target/target.ts';
import { type Action, changing, type Report } from './action.ts';
import { imagePullerFor } from './install-prefetch.ts';

const READ_WITHIN_MS = 30_000;

/** Runs only after the API responds, so that the next run does not reuse a setting that prevented the start. */
export function rememberStep({ cluster, receipt, settings }: Target): Step {
  // k3s reports its own version, which may be written differently from the requested version.
  const onHost = toRemember(cluster.type === 'k3s' ? { ...settings, kubernetesVersion: undefined } : settings, 'host');
  const inCluster = toRemember(settings, 'cluster');
  const location = async () => ({
    uid: await cluster.uid(),
    ...(cluster.type === 'existing' && { kubeconfig: cluster.access.files, context: cluster.access.context }),
  });
  return {
    id: 'settings.remember',
    title: 'Save the settings',
    inspect: async () =>
      doneIf(
        isDeepStrictEqual(receipt.cluster, { ...receipt.cluster, ...(await location()) }) &&
          isDeepStrictEqual(receipt.settings, onHost) &&
          isDeepStrictEqual((await cluster.receipt()).settings, inCluster),
      ),
    async apply() {
      const record = await cluster.receipt();
      await Promise.all([receipt.identify(await location()), receipt.remember(onHost), record.remember(inCluster)]);
      if (cluster.capabilities.ours)
        await record.record({ kind: MADE_CLUSTER, id: record.cluster.type, scope: 'cluster' });
      await forgetUninstall();
    },
  };
}

/** A k3s that Slipway installed already includes kubectl. */
export function kubectlStep({ cluster, settings }: Target): Plan {
  return !(cluster.type === 'k3s' && cluster.capabilities.ours) && kubectlSteps(settings);
}

/** The steps for the data that `uninstall --keep-data` left on this host. */
export function keptDataSteps({ local, cluster, settings }: Target): {
  setAside?: Step;
  putBack?: Step;
  reattach?: Step;
} {
  if (!local?.kept) return {};
  const { kept, state } = local;
  // If a cluster already exists, its pods may be using the kept directories, so they must not be moved.
  if (state === 'absent' && (settings.fresh || kept.cluster.role === 'worker'))
    return { setAside: setAsideStep(kept, settings) };
  const isOldK3s = cluster.type === 'k3s' && state !== 'absent' && kept.transaction?.kind === 'keep';
  return { putBack: isOldK3s ? putBackStep(kept) : undefined, reattach: reattachStep(kept, local, cluster) };
}

/**
 * Call this before anything is created or started. If a disk is not mounted, a new cluster would create empty
 * directories at its mount point.
 */
export async function requireKeptData(target: Target, warn: Caller['warn']): Promise<void> {
  const { local, settings } = target;
  if (!local?.kept || !keptDataSteps(target).reattach) return;
  if (local.state === 'absent' || !isReattached(local.kept)) await verifyKeptData(local.kept, settings, warn);
}

/** The step for the data that `uninstall --keep-data` left in the cluster. */
export async function resumeStep({ local, cluster, settings, apiReachable }: Target): Promise<Step | false> {
  return (
    (apiReachable ? await hasKeptData(cluster) : local?.state === 'stopped') && resumeInClusterStep(cluster, settings)
  );
}

/** Deploys and verifies the agent. `onceDeployed` runs in parallel with the wait for the agent to register. */
export async function agentPlan(
  { signal }: Caller,
  target: Target,
  { monitors }: AddonPlan,
  onceDeployed?: Step,
): Promise<Plan> {
  const { cluster, settings: given, previous, apiReachable, local } = target;
  if (!given.agent) return [];
  const { autoInstall, namespace, monitoringNamespace, reportMonitoring = cluster.capabilities.ours } = given;
  const reports = reportMonitoring && monitors && !autoInstall && monitoringNamespace === AGENT_NAMESPACES.monitoring;
  const settings = { ...given, reportMonitoring: reports };
  const mayBeGuarded = apiReachable
    ? (await guardInForce(await cluster.kube(withTimeout(READ_WITHIN_MS, signal)))).length > 0
    : local?.state !== 'absent';
  // On a first install a mistyped token is likely, and it is safe to stop the chart installs, since nothing runs yet.
  const stopsOthers = previous.agent === undefined && !previous.token;
  return parallel(
    [
      rollout(clusterDriver(cluster, settings, !!imagePullerFor(target)), settings, {
        stopsOthers,
        onceDeployed,
        isRunning: !!previous.token,
      }),
      !reports && mayBeGuarded && removeGuardStep(cluster, namespace),
    ],
    // If Slipway did not create the cluster, CoreDNS is changed only with auto-install, which is known to change it.
    (cluster.capabilities.ours || autoInstall) && internalNamesStep(cluster),
  );
}

/** Starts a cluster without changing it, and calls `then` when the settings stored in the cluster can be read. */
export function startFirst(
  caller: Caller,
  target: Target,
  then: (started: Target) => Promise<Action | Report>,
): Action {
  const { cluster, apiError } = target;
  const local = target.local as NonNullable<Target['local']>;
  return {
    ...changing(target),
    // The Lease cannot be acquired until the API responds.
    cluster: undefined,
    overview: [`The cluster must be started first. ${apiError?.message ?? 'It is stopped.'}`],
    consent: { question: 'Start it?' },
    plan: [keptDataSteps(target).putBack, local.distro.create(local.site).start, apiStep(local.site, cluster)],
    next: async () => then(await reopenTarget(caller, local)),
  };
}
