import { AGENT_NAMESPACES } from '../addons/addon.ts';
import { type Plan, parallel } from '../engine/plan.ts';
import type { Step } from '../engine/step.ts';
import { applyAll } from '../kube/apply.ts';
import type { Cluster } from '../kube/cluster.ts';
import { findRelease } from '../kube/helm/release.ts';
import type { Settings } from '../settings/table.ts';
import { restoreClusterId } from './identity.ts';
import { internalNamesStep } from './internal-names.ts';
import { AGENT, agentObjects } from './manifests.ts';
import { lowerGuardStep, raiseGuard } from './monitoring-guard.ts';
import { runnableSpec } from './node-images.ts';
import { removeFromCluster } from './remove-agent.ts';
import { AGENT_DEPLOYED } from './rollout.ts';
import { helmSteps } from './runtimes/helm.ts';
import { agentSteps, wantedSpec } from './spec.ts';

interface AgentPlanOptions {
  /** This run installs monitoring. */
  monitors: boolean;
  /** The cluster may hold the agent's admission policy. */
  mayBeGuarded: boolean;
  /** An agent that does not register stops the steps that run beside it. */
  stopsOthers: boolean;
}

/** Deploys and verifies the agent in a cluster, in the form that the settings name. */
export function agentPlan(
  cluster: Cluster,
  given: Settings,
  { monitors, mayBeGuarded, stopsOthers }: AgentPlanOptions,
): Plan {
  const { autoInstall, namespace, monitoringNamespace, reportMonitoring = cluster.capabilities.ours } = given;
  const reports = reportMonitoring && monitors && !autoInstall && monitoringNamespace === AGENT_NAMESPACES.monitoring;
  const settings = { ...given, reportMonitoring: reports };
  const steps =
    settings.agentVia === 'helm'
      ? helmSteps(cluster, settings)
      : agentSteps(cluster, settings).map((step) =>
          step.id === AGENT_DEPLOYED ? inPlaceOfHelm(step, cluster, settings) : step,
        );
  return parallel(
    [
      steps[0],
      steps[1] && { ...steps[1], stopsOthers },
      !reports && mayBeGuarded && lowerGuardStep(cluster, namespace),
    ],
    // Someone else's CoreDNS is changed only under auto-install, which is known to do so.
    (cluster.capabilities.ours || autoInstall) && internalNamesStep(cluster),
  );
}

/** The same step, which first removes a release of the agent that Slipway made. */
function inPlaceOfHelm(deploy: Step, cluster: Cluster, settings: Settings): Step {
  const hasRelease = async (signal: AbortSignal): Promise<boolean> =>
    !!(await findRelease(await cluster.kube(signal), { name: AGENT, namespace: settings.namespace }))?.scope;
  return {
    ...deploy,
    async inspect(context) {
      const [isHelms, state] = await Promise.all([hasRelease(context.signal), deploy.inspect(context)]);
      return isHelms ? 'needed' : state;
    },
    async apply(context) {
      if (!(await hasRelease(context.signal))) return deploy.apply(context);
      const kube = await cluster.kube(context.signal);
      // The token and the CA may be nowhere but in what is about to go.
      const spec = await runnableSpec(kube, await wantedSpec(kube, cluster, settings), settings, context);
      await removeFromCluster(cluster, settings, context);
      await restoreClusterId(cluster, settings.namespace, context);
      await raiseGuard(kube, spec, context.signal);
      await applyAll(kube, agentObjects(spec));
    },
  };
}
