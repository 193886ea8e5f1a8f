import { after, type Step } from '../../../engine/step.ts';
import { applyAll } from '../../../kube/apply.ts';
import type { Cluster } from '../../../kube/cluster.ts';
import { findRelease } from '../../../kube/helm/store.ts';
import type { Settings } from '../../../settings/table.ts';
import { AGENT, agentObjects } from '../manifests.ts';
import { agentSteps, wantedSpec } from '../steps.ts';
import { AGENT_DEPLOYED } from '../verify-step.ts';
import { helmSteps } from './helm.ts';
import { removeFromCluster } from './leaving.ts';

/** Takes an agent off this host. An agent in a cluster starts only after it. */
export const LEFT_HOST = 'agent.leave-host';

/** Deploys and verifies the agent in a cluster, in the form that the settings name. */
export function agentStepsVia(cluster: Cluster, settings: Settings): Step[] {
  if (settings.agentVia === 'helm') return after([LEFT_HOST], helmSteps(cluster, settings));
  const steps = agentSteps(cluster, settings);
  return after(
    [LEFT_HOST],
    steps.map((step) => (step.id === AGENT_DEPLOYED ? inPlaceOfHelm(step, cluster, settings) : step)),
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
      const spec = await wantedSpec(kube, cluster, settings);
      await removeFromCluster(cluster, settings, context);
      await applyAll(kube, agentObjects(spec));
    },
  };
}
