import { AGENT_NAMESPACES } from '../../addons/addon.ts';
import { after, type Step } from '../../engine/step.ts';
import { applyAll } from '../../kube/apply.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { findRelease } from '../../kube/helm/release.ts';
import type { Settings } from '../../settings/table.ts';
import { internalNamesStep } from '../internal-names.ts';
import { AGENT, agentObjects } from '../manifests.ts';
import { lowerGuardStep, raiseGuard } from '../monitoring-guard.ts';
import { runnableSpec } from '../node-images.ts';
import { agentSteps, wantedSpec } from '../steps.ts';
import { restoreClusterId } from '../verified.ts';
import { AGENT_DEPLOYED } from '../verify-step.ts';
import { helmSteps } from './helm.ts';
import { removeFromCluster } from './leaving.ts';

/** Takes an agent off this host. An agent in a cluster starts only after it. */
export const LEFT_HOST = 'agent.leave-host';

interface Situation {
  /** This run installs monitoring. */
  monitors: boolean;
  /** The cluster may hold the agent's admission policy. */
  mayBeGuarded: boolean;
}

/** Deploys and verifies the agent in a cluster, in the form that the settings name. */
export function agentStepsVia(cluster: Cluster, given: Settings, { monitors, mayBeGuarded }: Situation): Step[] {
  const { autoInstall, namespace, monitoringNamespace, reportMonitoring = cluster.capabilities.ours } = given;
  const reports = reportMonitoring && monitors && !autoInstall && monitoringNamespace === AGENT_NAMESPACES.monitoring;
  const settings = { ...given, reportMonitoring: reports };
  const steps =
    settings.agentVia === 'helm'
      ? helmSteps(cluster, settings)
      : agentSteps(cluster, settings).map((step) =>
          step.id === AGENT_DEPLOYED ? inPlaceOfHelm(step, cluster, settings) : step,
        );
  return [
    ...after([LEFT_HOST], steps),
    ...(reports || !mayBeGuarded ? [] : [lowerGuardStep(cluster, namespace)]),
    // Someone else's CoreDNS is changed only under auto-install, which is known to do so.
    ...(cluster.capabilities.ours || autoInstall ? [internalNamesStep(cluster)] : []),
  ];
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
