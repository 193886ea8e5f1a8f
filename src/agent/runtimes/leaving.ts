import { SlipwayError } from '../../engine/errors.ts';
import type { StepContext } from '../../engine/step.ts';
import { removeAll } from '../../kube/apply.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { describe, type KubeObject } from '../../kube/objects.ts';
import { PODS } from '../../kube/resources.ts';
import { waitFor } from '../../kube/watch.ts';
import type { Settings } from '../../settings/table.ts';
import { podSelection } from '../link.ts';
import { AGENT } from '../manifests.ts';
import { findAgentParts } from '../parts.ts';

/** Takes Slipway's agent out of a cluster, to make way for another form. Its identity and namespace stay, and `spared`. */
export async function removeFromCluster(
  cluster: Cluster,
  settings: Settings,
  context: StepContext,
  spared?: string,
): Promise<void> {
  const { removeReleaseStep } = await import('../../kube/helm/remove.ts');
  const kube = await cluster.kube(context.signal);
  const { deployments, others } = await findAgentParts(kube, settings);
  const name = { name: AGENT, namespace: settings.namespace };
  const release = removeReleaseStep(name, { id: AGENT, title: AGENT }, cluster, settings);
  if ((await release.inspect(context)) === 'needed') await release.apply(context);
  await removeAll(kube, deployments);
  context.progress('Waiting for the old agent to stop');
  for (const deployment of deployments) await waitFor(kube, PODS, podSelection(deployment), (pods) => !pods[0]);
  await removeAll(
    kube,
    others.filter(({ metadata }) => metadata.name !== spared),
  );
}

export function foreignAgent(deployment: KubeObject): SlipwayError {
  return new SlipwayError('agent-not-ours', `${describe(deployment)} is an agent that Slipway did not install.`, {
    fix: 'Take it over with `slipway install --agent-via manifest`, or remove it with `slipway uninstall`. Then run the same command.',
  });
}

/** The failure, with a word on how putting back the earlier agent went. */
export async function withOutcome(failure: SlipwayError, putBack: () => Promise<void>): Promise<SlipwayError> {
  const outcome = await putBack().then(
    () => 'The token and settings that worked before were put back, and the agent has registered again.',
    () => 'The agent has not registered with the settings that worked before, either.',
  );
  const { code, message, evidence, fix } = failure;
  return new SlipwayError(code, `${message} ${outcome}`, { evidence, fix });
}
