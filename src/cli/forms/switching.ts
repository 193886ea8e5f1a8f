// Moving the agent between a cluster and this host. The old one always stops before the new one starts.

import { caInForce, readAgent } from '../../agent/live.ts';
import { findAgentParts, foreignAgent, removeFromCluster } from '../../agent/remove-agent.ts';
import { AGENT_DEPLOYED } from '../../agent/rollout.ts';
import { isOurChart } from '../../agent/runtimes/chart.ts';
import { HOST_CONFIG } from '../../agent/runtimes/runtime.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { exists } from '../../host/files.ts';
import { isRoot } from '../../host/paths.ts';
import { CLUSTER_READY, type Cluster } from '../../kube/cluster.ts';
import { isOurs } from '../../kube/objects.ts';
import type { Overrides } from '../../settings/overrides.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { describeCluster, type Target } from '../../target/target.ts';
import { requireRoot } from '../elevate.ts';
import type { Session } from '../session.ts';
import { locate } from '../target/locate.ts';
import { openTarget } from '../target/target.ts';
import { WHY_ROOT } from './on-host.ts';

const CARRIED = ['token', 'clusterName', 'apiUrl', 'agentImage', 'logLevel', 'mirror', 'registryMirror', 'caFile'];

/** The settings that go with the agent from one form to another. */
function carried(before: Overrides): Overrides {
  return Object.fromEntries(Object.entries(before).filter(([key, value]) => CARRIED.includes(key) && value));
}

/** Root has not this user's records, so a cluster that only they know is handed over by its kubeconfig. */
export async function becomeRoot(session: Session): Promise<void> {
  if (isRoot()) return;
  const located = (await exists(HOST_CONFIG)) ? undefined : await locate(session.settings);
  const target = located && located.type !== 'k3s' ? await openTarget(session, located) : undefined;
  if (!target?.apiReachable) return requireRoot(session, WHY_ROOT);
  const { files, context } = target.cluster.access;
  process.env.KUBECONFIG = files.join(':');
  await requireRoot(session, WHY_ROOT, { clusterType: 'existing', context });
}

export function refuseClusterWork({ monitoring, app, autoInstall }: Overrides): void {
  const wish = (monitoring && 'Monitoring') || (app?.length && '--app') || (autoInstall && '--auto-install');
  if (!wish) return;
  throw usageError(
    'bad-setting',
    `${wish} needs a cluster, and an agent in Docker or as a binary comes with none.`,
    'Leave it out, or give --agent-via manifest.',
  );
}

export interface ClusterAgent {
  cluster: Cluster;
  before: Overrides;
  ca?: string;
  step: Step;
}

/** The agent in the cluster that this host knows or the user names, with the step that takes it out. */
export async function clusterAgent(session: Session): Promise<ClusterAgent | undefined> {
  const located = await locate(session.settings);
  if (!located) return undefined;
  const target = await openTarget(session, located);
  const { cluster, settings, previous, local } = target;
  if (local?.state === 'absent' || target.receipt.cluster.role === 'worker') return undefined;
  if (!target.apiReachable) {
    if (previous.agent === false) return undefined;
    throw new SlipwayError(
      'cluster-unreachable',
      `The agent may still be in ${describeCluster(target)}, which is down.`,
      {
        fix: 'Start the cluster with `slipway install`, or remove it with `slipway uninstall -k`. Then run the same command.',
      },
    );
  }
  const kube = await cluster.kube(session.signal);
  const { deployments } = await findAgentParts(kube, settings);
  if (deployments.length === 0) return undefined;
  const foreign = deployments.find((each) => !isOurs(each) && !isOurChart(each));
  if (foreign) throw foreignAgent(foreign);

  const step: Step = {
    id: 'agent.leave-cluster',
    title: `Remove the agent from ${describeCluster(target)}`,
    inspect: async () => 'needed',
    async apply(context) {
      // Or the cluster's next install would bring it back.
      const record = await cluster.receipt();
      await record.remember({ ...record.settings, agent: false });
      await removeFromCluster(cluster, settings, context);
    },
  };
  return {
    cluster,
    before: carried(previous),
    ca: caInForce(await readAgent(kube, settings.namespace)),
    step,
  };
}

/** For an install that names a form in a cluster: takes over a host agent's settings, and gives the steps that remove it. */
export async function leaveHost(session: Session): Promise<Step[]> {
  const { agentVia, agent: wanted } = session.overrides;
  if (!agentVia || wanted === false) return [];
  if (agentVia === 'docker' || agentVia === 'binary') refuseClusterWork(session.overrides);
  session.overrides.agent = true;
  if (!(await exists(HOST_CONFIG))) return [];

  const located = await locate(session.settings);
  if (!isRoot() && located && located.type !== 'k3s') {
    throw usageError(
      'bad-setting',
      'An agent runs on this host, and one in the cluster would be a second. Only root can remove it.',
      'Run `slipway uninstall --agent-via docker` (or binary), then the same command.',
    );
  }
  await requireRoot(session, WHY_ROOT);
  const { readHostAgent, removeFromHost, stopOnHost } = await import('../../agent/runtimes/host.ts');
  const { previous, receipt, ours } = await readHostAgent(session.signal);
  session.overrides = { ...carried(previous), ...session.overrides };
  session.settings = resolveSettings(session.overrides);
  const step: Step = {
    id: 'agent.leave-host',
    title: `Remove the agent in ${ours[0]?.runtime.description ?? 'this host'}`,
    needs: [CLUSTER_READY],
    inspect: async () => 'needed',
    apply: ({ signal }) => stopOnHost(signal),
  };
  // Only now is the token somewhere else.
  const forget: Step = {
    id: 'agent.forget-host',
    title: "Delete the agent's token and settings from this host",
    needs: ['agent.leave-host', AGENT_DEPLOYED],
    inspect: async () => 'needed',
    async apply({ signal }) {
      await removeFromHost(signal);
      await receipt.discard();
    },
  };
  return [step, forget];
}

/** A cluster that is new to Slipway gets no second agent beside this host's, unless the user asks for one. */
export async function keepOneAgent(session: Session, { settings, previous }: Target): Promise<void> {
  const { agent, agentVia } = session.overrides;
  if (agent !== undefined || agentVia || previous.agent !== undefined || previous.agentImage) return;
  if (!(await exists(HOST_CONFIG))) return;
  settings.agent = false;
  session.warn('An agent runs on this host, so the cluster gets none. To move it there, give --agent-via manifest.');
}
