import { AGENT_NAMESPACES } from '../addons/addon.ts';
import { type Plan, parallel, type Step } from '../engine/plan.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { internalNamesStep } from './internal-names.ts';
import { lowerGuardStep } from './monitoring-guard.ts';
import { rollout } from './rollout.ts';
import { clusterDriver } from './runtimes/cluster.ts';

interface AgentPlanOptions {
  /** This run installs monitoring. */
  monitors: boolean;
  /** The cluster may hold the agent's admission policy. */
  mayBeGuarded: boolean;
  /** An agent that does not register stops the steps that run beside it. */
  stopsOthers: boolean;
  /** Runs beside the wait for the agent to register. */
  onceDeployed?: Step;
}

/** Deploys and verifies the agent in a cluster, in the runtime that the settings name. */
export function agentPlan(
  cluster: Cluster,
  given: Settings,
  { monitors, mayBeGuarded, ...options }: AgentPlanOptions,
): Plan {
  const { autoInstall, namespace, monitoringNamespace, reportMonitoring = cluster.capabilities.ours } = given;
  const reports = reportMonitoring && monitors && !autoInstall && monitoringNamespace === AGENT_NAMESPACES.monitoring;
  const settings = { ...given, reportMonitoring: reports };
  return parallel(
    [
      rollout(clusterDriver(cluster, settings), settings, options),
      !reports && mayBeGuarded && lowerGuardStep(cluster, namespace),
    ],
    // Someone else's CoreDNS is changed only under auto-install, which is known to do so.
    (cluster.capabilities.ours || autoInstall) && internalNamesStep(cluster),
  );
}
