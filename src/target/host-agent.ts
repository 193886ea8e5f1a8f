// Handles an agent that runs on this host, in Docker or as a service, and moves it to or from a cluster. The old agent
// always stops before the new one starts.

import { findAgentParts, refuseForeignAgents, removeFromCluster } from '../agent/handover.ts';
import { caInForce, readAgent } from '../agent/live.ts';
import { HOST_CONFIG } from '../agent/runtimes/runtime.ts';
import { type Caller, withOverrides } from '../engine/caller.ts';
import { SlipwayError, usageError, withEvidence } from '../engine/errors.ts';
import type { Step } from '../engine/plan.ts';
import { exists } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import type { Overrides } from '../settings/resolve.ts';
import { locate } from './known.ts';
import { openTarget } from './open.ts';
import { describeCluster, needsStarting, type Target } from './target.ts';

export const WHY_ROOT = 'An agent on this host needs root';
const CARRIED = ['token', 'clusterName', 'apiUrl', 'agentImage', 'logLevel', 'mirror', 'registryMirror', 'caFile'];

/** Returns the settings that are kept when the agent moves from one runtime to another. */
function carried(previous: Overrides): Overrides {
  return Object.fromEntries(Object.entries(previous).filter(([key, value]) => CARRIED.includes(key) && value));
}

/** Root cannot see this user's receipts, so a cluster that only the user knows is passed to root as a kubeconfig. */
export async function becomeRootForHostAgent(caller: Caller): Promise<void> {
  refuseClusterWork(caller.overrides);
  if (isRoot()) return;
  const ref = (await exists(HOST_CONFIG)) ? undefined : await locate(caller.settings);
  const target = ref && ref.type !== 'k3s' ? await openTarget(caller, ref) : undefined;
  if (!target?.apiReachable) return caller.requireRoot(WHY_ROOT);
  const { files, context } = target.cluster.access;
  await caller.requireRoot(WHY_ROOT, { clusterType: 'existing', context }, { KUBECONFIG: files.join(':') });
}

function refuseClusterWork({ monitoring, app, autoInstall }: Overrides): void {
  const wish = (monitoring && 'Monitoring') || (app?.length && '--app') || (autoInstall && '--auto-install');
  if (!wish) return;
  throw usageError(
    'bad-setting',
    `${wish} needs a cluster, but no cluster is installed for an agent that runs in Docker or as a binary.`,
    'Remove that option, or pass --agent-via manifest.',
  );
}

interface ClusterAgentHandover {
  target: Target;
  previous: Overrides;
  ca?: string;
  remove: Step;
}

/** Finds the agent in the known or selected cluster, and returns it with the step that removes it. */
export async function findClusterAgent(caller: Caller): Promise<ClusterAgentHandover | undefined> {
  const ref = await locate(caller.settings);
  if (!ref) return undefined;
  const target = await openTarget(caller, ref);
  const { cluster, settings, previous, apiError } = target;
  if (needsStarting(target) && previous.agent !== false) {
    const message = `The agent may still be in ${describeCluster(target)}, which is down.`;
    throw new SlipwayError('cluster-unreachable', message, {
      evidence: apiError && withEvidence(apiError),
      fix: 'Start the cluster with `slipway start`, or remove it with `slipway uninstall -k`. Then run the same command.',
    });
  }
  if (!target.apiReachable) return undefined;
  const kube = await cluster.kube(caller.signal);
  const { deployments } = await findAgentParts(kube, settings);
  if (deployments.length === 0) return undefined;
  refuseForeignAgents(deployments);

  const remove: Step = {
    id: 'agent.leave-cluster',
    title: `Remove the agent from ${describeCluster(target)}`,
    async apply(context) {
      // Without this setting, the next install on the cluster would deploy the agent again.
      const record = await cluster.receipt();
      await record.remember({ ...record.settings, agent: false });
      await removeFromCluster(cluster, settings, context);
    },
  };
  return { target, previous: carried(previous), ca: caInForce(await readAgent(kube, settings.namespace)), remove };
}

export interface HostAgentHandover {
  stop: Step;
  /** This step runs after the token has been stored in the cluster. */
  forget: Step;
}

/** When an install selects an in-cluster runtime, this reuses the settings of the agent that runs on this host. */
export async function takeOverHostAgent(given: Caller): Promise<{ caller: Caller; hostAgent?: HostAgentHandover }> {
  const { agentVia, agent } = given.overrides;
  if (!agentVia || agent === false) return { caller: given };
  const overrides = { ...given.overrides, agent: true };
  if (!(await exists(HOST_CONFIG))) return { caller: withOverrides(given, overrides) };
  const ref = await locate(given.settings);
  if (!isRoot() && ref && ref.type !== 'k3s') {
    throw usageError(
      'bad-setting',
      'An agent already runs on this host, and must be removed before one is deployed in the cluster. Only root can remove it.',
      'Run `slipway uninstall --agent-via docker` (or binary), then run the same command.',
    );
  }
  await given.requireRoot(WHY_ROOT);
  const { readHostAgent, removeFromHost, stopOnHost } = await import('../agent/runtimes/host.ts');
  const { previous, receipt, ours } = await readHostAgent(given.signal);
  const stop: Step = {
    id: 'agent.leave-host',
    title: `Remove the agent in ${ours[0]?.runtime.description ?? 'this host'}`,
    apply: ({ signal }) => stopOnHost(signal),
  };
  const forget: Step = {
    id: 'agent.forget-host',
    title: "Delete the agent's token and settings from this host",
    async apply({ signal }) {
      await removeFromHost(signal);
      await receipt.discard();
    },
  };
  return { caller: withOverrides(given, { ...carried(previous), ...overrides }), hostAgent: { stop, forget } };
}
