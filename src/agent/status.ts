import { type Finding, fail, pass, skip, turnedOff, warn } from '../engine/findings.ts';
import { outOfDate } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { type Deployment, describe, isOurs } from '../kube/objects.ts';
import { unreadyWorkloads } from '../kube/rollout.ts';
import type { Settings } from '../settings/table.ts';
import { clusterIdChange, hasRegistered, lastVerified, type Verified } from './identity.ts';
import { isPublicInForce, type LiveAgent, readAgent, reportsMonitoring } from './live.ts';
import { failureFinding } from './log.ts';
import { type AgentSpec, agentObjects, isOurChart } from './manifests.ts';
import { GUARD, guardObjects } from './monitoring-guard.ts';
import { getRegistration } from './registration.ts';
import { describeRouting, type RoutingMode } from './routing.ts';
import { getHostRegistration, type HostAgent, hasHostRegistered, hostSpecInForce } from './runtimes/host.ts';
import { wantedSpec } from './spec.ts';
import { busyboxOf, NOT_SUPERVISED } from './supervisor.ts';

const RERUN = 'Run `slipway install`.';
const UNSUPERVISED = warn('agent.supervisor', NOT_SUPERVISED.message, NOT_SUPERVISED.fix);

/** The agent's registration and identity, the routing, and whether the agent is still as Slipway would deploy it. */
export async function agentFindings(
  kube: Kube,
  cluster: Cluster,
  settings: Settings,
  routing: RoutingMode,
): Promise<Finding[]> {
  const live = await readAgent(kube, settings.namespace);
  const { deployment } = live;
  if (!deployment) {
    const absent = settings.agent
      ? fail('agent', `There is no PipeOps agent in ${settings.namespace}.`, RERUN)
      : turnedOff('agent', 'The PipeOps agent is turned off.');
    return [absent, turnedOff('routing', 'Without the agent, PipeOps routes nothing to this cluster.')];
  }
  const findings = [
    await registrationFinding(kube, cluster, deployment),
    ...identityFindings(await lastVerified(cluster, settings.namespace), live),
    routingFinding(routing, settings.ingressSync, live),
  ];
  if (!isOurs(deployment) && !isOurChart(deployment))
    return [...findings, skip('drift.agent', 'Slipway did not deploy this agent.')];

  const busyboxImage = busyboxOf(deployment.spec?.template);
  if (!busyboxImage) findings.push(UNSUPERVISED);
  // The CA file is local to one machine and may have been deleted, so the CA in the cluster is used.
  const inForce = { caFile: undefined, reportMonitoring: reportsMonitoring(live) };
  const spec = { ...(await wantedSpec(kube, cluster, { ...settings, ...inForce })), busyboxImage };
  if (spec.reportsMonitoring) findings.push(await guardFinding(kube, spec));
  if (isOurChart(deployment)) return [...findings, skip('drift.agent', 'Helm manages this agent.')];
  const drifted = (await outOfDate(kube, agentObjects(spec))).map(describe);
  const drift =
    drifted.length > 0
      ? warn('drift.agent', `These differ from what Slipway would deploy: ${drifted.join(', ')}.`, RERUN)
      : pass('drift.agent', 'The agent has not been changed since Slipway deployed it.');
  return [...findings, drift];
}

async function registrationFinding(kube: Kube, cluster: Cluster, deployment: Deployment): Promise<Finding> {
  const status = await getRegistration(kube, deployment);
  if (status.state === 'registered') return pass('agent', 'The agent is registered with PipeOps.');
  if (status.state === 'failed') return failureFinding(status.error, await hasRegistered(cluster, deployment));
  // A running agent is not Ready only because it is not registered, so its readiness adds no information.
  const [cause = status.detail] = status.isRunning ? [] : await unreadyWorkloads(kube, [deployment]);
  return fail(
    'agent',
    `The agent is not registered with PipeOps. ${cause}`,
    'If the host or the pod has just started, wait a minute. Otherwise fix this problem, or run `slipway install`.',
  );
}

/** For the agent outside any cluster. */
export async function hostAgentFindings(agent: HostAgent, signal: AbortSignal): Promise<Finding[]> {
  const lead = 'The agent on this host is not registered with PipeOps. ';
  const [found] = agent.ours;
  if (!found) return [fail('agent', `${lead}It is no longer installed.`, RERUN)];
  const rest = found.supervised ? [] : [UNSUPERVISED];
  const status = await getHostRegistration(found.runtime, hostSpecInForce(agent), signal);
  if (status.state === 'failed') return [failureFinding(status.error, hasHostRegistered(agent), lead), ...rest];
  if (status.state === 'pending') return [fail('agent', `${lead}${status.detail}.`, RERUN), ...rest];
  return [pass('agent', `The agent in ${found.runtime.description} is registered with PipeOps.`), ...rest];
}

function routingFinding(routing: RoutingMode, ingressSync: boolean, live: LiveAgent): Finding {
  if (!ingressSync || isPublicInForce(live) || routing === 'private')
    return pass('routing', `Routing is ${describeRouting(routing, ingressSync)}.`);
  return warn(
    'routing',
    'The ingress controller has a public address, but the agent is still set to use its tunnel.',
    RERUN,
  );
}

function identityFindings(verified: Verified, { state }: LiveAgent): Finding[] {
  const change = clusterIdChange(verified, state?.data);
  if (change)
    return [
      warn(
        'agent.identity',
        change,
        'Check the dashboard. `slipway install` accepts the new ID, and records the old one.',
      ),
    ];
  const { clusterId, formerClusterIds } = verified;
  return formerClusterIds
    ? [pass('agent.identity', `The cluster ID is ${clusterId}. It was ${formerClusterIds} before.`)]
    : [];
}

async function guardFinding(kube: Kube, spec: AgentSpec): Promise<Finding> {
  const id = 'agent.monitoring';
  if ((await outOfDate(kube, guardObjects(spec))).length === 0)
    return pass(
      id,
      `The agent reports monitoring's addresses to PipeOps, and the policy ${GUARD} blocks its auto-install.`,
    );
  const message = `The admission policy ${GUARD} is missing or changed, so the agent may expose Prometheus and Loki to anyone.`;
  return fail(id, message, RERUN);
}
