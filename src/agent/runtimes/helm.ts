import { isDeepStrictEqual } from 'node:util';
import { SlipwayError } from '../../engine/errors.ts';
import { secret } from '../../engine/redact.ts';
import { doneIf, type Step, type StepContext } from '../../engine/step.ts';
import { withTimeout } from '../../engine/wait.ts';
import { inScratchFolder } from '../../host/files.ts';
import { applyAll, ensureNamespace, outOfDate } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { releaseStep } from '../../kube/helm/install.ts';
import { driftOf } from '../../kube/helm/manifest.ts';
import { findRelease, manifestOf, valuesOf } from '../../kube/helm/release.ts';
import { isOurs, type KubeObject, named } from '../../kube/objects.ts';
import { CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, DEPLOYMENTS, type Deployment, SECRETS } from '../../kube/resources.ts';
import type { Settings } from '../../settings/table.ts';
import { stopAndSave } from '../adoption.ts';
import { specToGoBackTo } from '../fallback.ts';
import { isNoted, noteRegistration, restoreClusterId } from '../identity.ts';
import { digestRunBy, wantedRelease } from '../image.ts';
import { readAgent } from '../live.ts';
import { AGENT, type AgentSpec, agentObjects, revisionOf } from '../manifests.ts';
import { guardObjects, raiseGuard } from '../monitoring-guard.ts';
import { runnableSpec } from '../node-images.ts';
import { awaitRegistration, findAgentPod, getRegistration, replaceFailedPod } from '../registration.ts';
import { findAgentParts, foreignAgent, removeFromCluster, withOutcome } from '../remove-agent.ts';
import { AGENT_DEPLOYED, registrationStep, withRollbackBudget } from '../rollout.ts';
import { PREVIOUS, type PreviousSettings, REPLACED } from '../snapshots.ts';
import { wantedSpec } from '../spec.ts';
import { SUPERVISOR } from '../supervisor.ts';
import { agentRelease, chartValues, isOurChart, prepareChart } from './chart.ts';

const FALL_BACK_WITHIN_MS = 120_000;

type HelmFallback = PreviousSettings & { release?: string };
/** What Slipway notes in the release's values. */
type Installed = { spec?: AgentSpec; release?: string };

/** The agent as a release of the vendor's chart, beside rights that Slipway applies itself. */
export function helmSteps(cluster: Cluster, settings: Settings): Step[] {
  const { namespace } = settings;
  const name = { name: AGENT, namespace };
  let rolled = false;

  const install = async (
    spec: AgentSpec,
    from: Settings,
    context: StepContext,
    around = (change: (context: StepContext) => Promise<void>): Promise<void> => change(context),
  ): Promise<void> => {
    await inScratchFolder(async (folder) => {
      const release = agentRelease(spec, wantedRelease(from), await prepareChart(folder, spec, from, context));
      await around(async (changing) => {
        const kube = await cluster.kube(changing.signal);
        await ensureNamespace(kube, namespace);
        await Promise.all([
          applyAll(kube, besideChart(spec)),
          raiseGuard(kube, spec, changing.signal),
          restoreClusterId(cluster, namespace, changing),
        ]);
        await releaseStep(release, { id: AGENT_DEPLOYED, title: AGENT }, cluster, settings).apply(changing);
      });
    });
  };

  const afterFallingBack = async (error: unknown, outer: StepContext): Promise<unknown> => {
    if (!(error instanceof SlipwayError) || outer.signal.aborted) return error;
    const context = { ...outer, signal: withTimeout(FALL_BACK_WITHIN_MS, outer.signal) };
    const kube = await cluster.kube(context.signal);
    const saved: HelmFallback | undefined = await PREVIOUS.read(kube, namespace);
    if (!saved) return error;
    const { release, ...previous } = saved;
    secret(previous.token);
    context.progress('Putting back the settings that worked');
    return withOutcome(error, async () => {
      const failed = await findAgentPod(kube, await deploymentOf(kube, namespace));
      await install(specToGoBackTo(previous, failed), { ...settings, agentRelease: release }, context);
      await PREVIOUS.drop(kube, namespace);
      await awaitRegistration(kube, await deploymentOf(kube, namespace), context);
    });
  };

  /** Where there is an agent to go back to, time is kept for that. */
  const orFallBack = async (context: StepContext, work: (context: StepContext) => Promise<void>): Promise<void> => {
    const isOnTrial = !!(await PREVIOUS.read(await cluster.kube(context.signal), namespace));
    await (isOnTrial ? withRollbackBudget(settings, context, work) : work(context)).catch(async (error) => {
      throw await afterFallingBack(error, context);
    });
  };

  const deploy: Step = {
    id: AGENT_DEPLOYED,
    title: "Install the PipeOps agent's chart",
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const [{ deployments }, installed] = await Promise.all([findAgentParts(kube, settings), findRelease(kube, name)]);
      const foreign = deployments.find((each) => !isOurs(each) && !isOurChart(each));
      if (foreign) throw foreignAgent(foreign);
      if (installed?.status !== 'deployed' || installed.changedByHand) return 'needed';
      const spec = await wantedSpec(kube, cluster, settings);
      const wanted = JSON.parse(JSON.stringify(chartValues(spec, wantedRelease(settings))));
      const departures = [
        ...(await driftOf(kube, manifestOf(installed))),
        ...(await outOfDate(kube, [...besideChart(spec), ...guardObjects(spec)])),
      ];
      return doneIf(isDeepStrictEqual(valuesOf(installed), wanted) && departures.length === 0);
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      await ensureNamespace(kube, namespace);
      const spec = await runnableSpec(kube, await wantedSpec(kube, cluster, settings), settings, context);
      await install(spec, settings, context, async (change) => {
        const live = await kube.get(DEPLOYMENTS, AGENT, namespace);
        const installed = await findRelease(kube, name);
        const { spec: previous, release } = ((installed && valuesOf(installed).slipway) ?? {}) as Installed;
        if (live && previous && (await getRegistration(kube, live)).state === 'registered') {
          const saved: HelmFallback = { ...previous, release, ranAs: digestRunBy(await findAgentPod(kube, live)) };
          await PREVIOUS.save(kube, namespace, saved);
        }
        // Helm takes over no object of another's, and a Deployment's selector cannot change.
        if (!installed) {
          // The token and the CA may be nowhere but in what is about to go, so that is saved first.
          const { sources } = await readAgent(kube, namespace);
          if (live) await stopAndSave(kube, { deployment: live, sources }, agentObjects(spec), context);
          await removeFromCluster(cluster, settings, context, REPLACED.name);
        }
        await orFallBack(context, change);
        rolled = !installed || revisionOf(live) !== revisionOf(await deploymentOf(kube, namespace));
      });
      await kube.remove(named(SECRETS, REPLACED.name, namespace));
    },
  };

  const verify = registrationStep(settings, {
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const deployment = await deploymentOf(kube, namespace);
      const [link, fallback, noted] = await Promise.all([
        getRegistration(kube, deployment),
        PREVIOUS.read(kube, namespace),
        isNoted(kube, cluster, deployment),
      ]);
      return doneIf(!rolled && link.state === 'registered' && !fallback && noted);
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const deployment = await deploymentOf(kube, namespace);
      if (!rolled) await replaceFailedPod(kube, deployment, () => restoreClusterId(cluster, namespace, context));
      await orFallBack(context, (trial) => awaitRegistration(kube.until(trial.signal), deployment, trial));
      await PREVIOUS.drop(kube, namespace);
      await noteRegistration(cluster, deployment, context);
    },
  });
  return [deploy, verify];
}

/** The agent's RBAC and its supervisor's script. */
function besideChart(spec: AgentSpec): KubeObject[] {
  const rbac = [CLUSTER_ROLES.kind, CLUSTER_ROLE_BINDINGS.kind];
  return agentObjects(spec).filter(({ kind, metadata }) => rbac.includes(kind) || metadata.name === SUPERVISOR);
}

async function deploymentOf(kube: Kube, namespace: string): Promise<Deployment> {
  const deployment = await kube.get(DEPLOYMENTS, AGENT, namespace);
  if (deployment) return deployment;
  throw new SlipwayError('agent-missing', "The agent's release has no Deployment.", { fix: 'Run `slipway install`.' });
}
