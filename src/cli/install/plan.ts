import { isDeepStrictEqual } from 'node:util';
import type { AddonPlan } from '../../addons/plan.ts';
import { guardInForce } from '../../agent/monitoring-guard.ts';
import { agentPlan } from '../../agent/plan.ts';
import { CLUSTER_DELETED, CLUSTER_STARTED, type Distro, MADE_CLUSTER, type Site } from '../../distros/distro.ts';
import { kubectlSteps } from '../../distros/user-kubectl.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { stepsOf } from '../../engine/plan.ts';
import { after, doneIf, type Step } from '../../engine/step.ts';
import { withTimeout } from '../../engine/wait.ts';
import { hasKeptData, resumeInClusterStep } from '../../kept-data/in-cluster.ts';
import { CLUSTER_READY, CLUSTER_UP } from '../../kube/cluster.ts';
import { toRemember } from '../../settings/resolve.ts';
import type { Target } from '../../target/target.ts';

const READ_WITHIN_MS = 30_000;

/** The whole of an install, a rerun and a resumed run. */
export async function installPlan(
  target: Target,
  fixes: Step[],
  components: Pick<AddonPlan, 'plan' | 'monitors'>,
): Promise<Step[]> {
  const { cluster, settings } = target;
  return [
    ...fixes,
    ...(await clusterSteps(target)),
    rememberStep(target),
    // A k3s of ours brings its own.
    ...(cluster.type === 'k3s' && cluster.capabilities.ours ? [] : kubectlSteps(settings, ['settings.remember'])),
    ...(await keptDataSteps(target)),
    ...after(
      ['data.*'],
      [...after([CLUSTER_READY], stepsOf(components.plan)), ...(await agentSteps(target, components.monitors))],
    ),
  ];
}

async function agentSteps(
  { cluster, settings, previous, apiReachable, local }: Target,
  monitors: boolean,
): Promise<Step[]> {
  if (!settings.agent) return [];
  const mayBeGuarded = apiReachable
    ? (await guardInForce(await cluster.kube(withTimeout(READ_WITHIN_MS)))).length > 0
    : local?.state !== 'absent';
  // At a first install a mistyped token is likely, and the charts have nothing running that a stop would upset.
  const stopsOthers = previous.agent === undefined && !previous.token;
  // With auto-install on, the agent replaces any release that it does not find deployed.
  const needs = [
    CLUSTER_READY,
    'settings.remember',
    'agent.leave-host',
    ...(settings.autoInstall ? ['component.*'] : []),
  ];
  return after(needs, stepsOf(agentPlan(cluster, settings, { monitors, mayBeGuarded, stopsOthers })));
}

async function clusterSteps({ local, cluster }: Target): Promise<Step[]> {
  if (!local) return [];
  const [{ readinessSteps }, { addEntryStep }, { commandStep }] = await Promise.all([
    import('../../distros/readiness.ts'),
    import('../../distros/user-kubeconfig.ts'),
    import('../../host/own-command.ts'),
  ]);
  const { distro, site } = local;
  // While the cluster is still there, the deletion had not begun, and all can be taken back.
  if (site.receipt.isUnfinished(CLUSTER_DELETED) && local.state === 'absent') {
    throw new SlipwayError('uninstall-unfinished', 'An uninstall was stopped while it deleted this cluster.', {
      fix: 'Run that uninstall again, with the same flags, and then this command.',
    });
  }
  const creation = after(['fix.*', 'data.set-aside'], distro.create(site));
  return [
    ...commandStep(site.facts.user),
    ...creation,
    ...(local.state === 'absent' && site.settings.agent ? prefetchStep(distro, site, creation) : []),
    ...readinessSteps(site, cluster, distro.startWatch),
    addEntryStep(site, distro.kubeconfigPath(site.key)),
  ];
}

/** Takes up what an uninstall with --keep-data left, on this host or in the cluster. */
async function keptDataSteps({ local, cluster, settings, apiReachable }: Target): Promise<Step[]> {
  const inCluster = apiReachable ? await hasKeptData(cluster) : local?.state === 'stopped';
  const steps = inCluster ? [resumeInClusterStep(cluster, settings)] : [];
  if (!local?.kept) return steps;
  const { putBackStep, reattachStep, setAsideStep } = await import('../../kept-data/reattach.ts');
  const { kept, state } = local;
  // Under a cluster that is there already, pods may be using those folders.
  if (state === 'absent' && (settings.fresh || kept.cluster.role === 'worker')) return [setAsideStep(kept)];
  const isOldK3s = cluster.type === 'k3s' && state !== 'absent' && local.site.receipt.made('kept-data').length > 0;
  return [...steps, ...(isOldK3s ? [putBackStep(kept)] : []), reattachStep(kept, local, cluster)];
}

/** The pull then overlaps the nodes' start, where it would otherwise follow it. */
function prefetchStep({ pullImage }: Distro, site: Site, creation: Step[]): Step[] {
  if (!pullImage) return [];
  const step: Step = {
    id: 'agent.prefetch',
    title: "Fetch the agent's image",
    needs: creation.find(({ id }) => id === CLUSTER_STARTED)?.needs,
    optional: true,
    inspect: async () => 'needed',
    apply: (context) => pullImage(site, site.settings.agentImage, context),
  };
  return [step];
}

/** Only once the cluster answers, so that a setting which kept it from starting is not carried into the next run. */
function rememberStep({ cluster, receipt, settings }: Target): Step {
  // k3s tells its own version, which may be spelt otherwise than the one that was asked for.
  const onHost = toRemember(cluster.type === 'k3s' ? { ...settings, kubernetesVersion: undefined } : settings, 'host');
  const inCluster = toRemember(settings, 'cluster');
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
      if (cluster.capabilities.ours)
        await record.record({ kind: MADE_CLUSTER, id: record.cluster.type, scope: 'cluster' });
    },
  };
}
