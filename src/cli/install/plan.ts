import { isDeepStrictEqual } from 'node:util';
import { agentSteps } from '../../apps/pipeops/steps.ts';
import { CLUSTER_STARTED, type Distro, MADE_CLUSTER, type Site } from '../../distros/distro.ts';
import { after, doneIf, type Step } from '../../engine/step.ts';
import { CLUSTER_UP } from '../../kube/cluster.ts';
import { toRemember } from '../../settings/resolve.ts';
import type { Target } from '../target/target.ts';

/** The whole of an install, a rerun and a resumed run. */
export async function installPlan(target: Target, fixes: Step[], components: Step[]): Promise<Step[]> {
  const { cluster, settings } = target;
  return [
    ...fixes,
    ...(await clusterSteps(target)),
    rememberStep(target),
    ...components,
    ...(settings.agent ? agentSteps(cluster, settings) : []),
  ];
}

async function clusterSteps({ local, cluster }: Target): Promise<Step[]> {
  if (!local) return [];
  const [{ readinessSteps }, { addEntryStep }, { commandStep }] = await Promise.all([
    import('../../distros/readiness.ts'),
    import('../../distros/user-kubeconfig.ts'),
    import('../../host/own-command.ts'),
  ]);
  const { distro, site } = local;
  return [
    ...commandStep(site.facts.user),
    ...after(['fix.*'], distro.create(site)),
    ...(local.state === 'absent' && site.settings.agent ? prefetchStep(distro, site) : []),
    ...readinessSteps(site, cluster),
    addEntryStep(site, distro.kubeconfigPath(site.key)),
  ];
}

/** The pull then overlaps the nodes' start, where it would otherwise follow it. */
function prefetchStep({ pullImage }: Distro, site: Site): Step[] {
  if (!pullImage) return [];
  const step: Step = {
    id: 'agent.prefetch',
    title: "Fetch the agent's image",
    needs: [CLUSTER_STARTED],
    inspect: async () => 'needed',
    apply: (context) => pullImage(site, site.settings.agentImage, context),
  };
  return [step];
}

/** Only once the cluster answers, so that a setting which kept it from starting is not carried into the next run. */
export function rememberStep({ cluster, receipt, settings }: Target): Step {
  const [onHost, inCluster] = [toRemember(settings, 'host'), toRemember(settings, 'cluster')];
  const whereItIs = async () => ({
    uid: await cluster.uid(),
    ...(cluster.type === 'existing' && { kubeconfig: cluster.access.files, context: cluster.access.context }),
  });
  return {
    id: 'settings.remember',
    title: 'Remember the settings',
    needs: [CLUSTER_UP],
    inspect: async () =>
      doneIf(
        isDeepStrictEqual(receipt.cluster, { ...receipt.cluster, ...(await whereItIs()) }) &&
          isDeepStrictEqual(receipt.settings, onHost) &&
          isDeepStrictEqual((await cluster.receipt()).settings, inCluster),
      ),
    async apply() {
      const record = await cluster.receipt();
      await Promise.all([receipt.identify(await whereItIs()), receipt.remember(onHost), record.remember(inCluster)]);
      if (cluster.offers.ours) await record.record({ kind: MADE_CLUSTER, id: record.cluster.type, scope: 'cluster' });
    },
  };
}
