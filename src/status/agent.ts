import { isOurChart } from '../apps/pipeops/forms/chart.ts';
import { linkOf } from '../apps/pipeops/link.ts';
import { isPublicInForce, readAgent } from '../apps/pipeops/live.ts';
import { agentObjects } from '../apps/pipeops/manifests.ts';
import { wantedSpec } from '../apps/pipeops/steps.ts';
import { describeRouting, type RoutingMode } from '../apps/routing.ts';
import { withEvidence } from '../engine/errors.ts';
import { type Finding, fail, pass, skip, warn } from '../engine/findings.ts';
import { outOfDate } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { describe, isOurs } from '../kube/objects.ts';
import type { Deployment } from '../kube/resources.ts';
import { unreadyWorkloads } from '../kube/rollout.ts';
import type { Settings } from '../settings/table.ts';

const RERUN = 'Run `slipway install`.';

/** The agent's link, the routing mode, and whether the agent is still as Slipway would deploy it. */
export async function agentFindings(
  kube: Kube,
  cluster: Cluster,
  settings: Settings,
  routing: RoutingMode,
): Promise<Finding[]> {
  const live = await readAgent(kube, settings.namespace);
  const routed = pass('routing', `Routing is ${describeRouting(routing)}.`);
  const { deployment } = live;
  if (!deployment) {
    const absent = settings.agent
      ? fail('agent', `There is no PipeOps agent in ${settings.namespace}.`, RERUN)
      : skip('agent', 'The PipeOps agent is turned off.');
    return [absent, routed];
  }
  const link = await linkFinding(kube, deployment);
  if (isOurChart(deployment)) return [link, routed, skip('drift.agent', 'Helm manages this agent.')];
  if (!isOurs(deployment)) return [link, routed, skip('drift.agent', 'Slipway did not deploy this agent.')];
  if (isPublicInForce(live) !== (routing === 'public')) {
    return [link, warn('routing', `${routed.message} The agent is still set up for the other mode.`, RERUN)];
  }
  // The CA file is one machine's, and may be gone; the one in the cluster is what counts.
  const spec = await wantedSpec(kube, cluster, { ...settings, caFile: undefined, dryRun: true });
  const drifted = (await outOfDate(kube, agentObjects(spec))).map(describe);
  const drift =
    drifted.length > 0
      ? warn('drift.agent', `These differ from what Slipway would deploy: ${drifted.join(', ')}.`, RERUN)
      : pass('drift.agent', 'The agent is as Slipway deployed it.');
  return [link, routed, drift];
}

async function linkFinding(kube: Kube, deployment: Deployment): Promise<Finding> {
  const link = await linkOf(kube, deployment);
  if (link.state === 'registered') return pass('agent', 'The agent is registered with PipeOps.');
  if (link.state === 'failed') {
    return fail('agent', withEvidence(link.error), link.error.fix.replace('the same command', '`slipway install`'));
  }
  const [cause = link.detail] = await unreadyWorkloads(kube, [deployment]);
  return fail('agent', `The agent is not registered with PipeOps. ${cause}`, 'Mend that, or run `slipway install`.');
}
