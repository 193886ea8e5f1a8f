// The rollout's driver for an agent in a cluster, as a manifest or as a release of the vendor's chart.

import { SlipwayError } from '../../engine/errors.ts';
import type { StepContext } from '../../engine/plan.ts';
import { secret } from '../../engine/redact.ts';
import { inScratchDirectory } from '../../host/files.ts';
import { applyAll, ensureNamespace, outOfDate, removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { findRelease, type InstalledRelease } from '../../kube/helm/release.ts';
import { DEPLOYMENTS, type Deployment } from '../../kube/objects.ts';
import type { Settings } from '../../settings/table.ts';
import {
  ADOPTED,
  findAgentParts,
  readAdopted,
  refuseForeignAgents,
  removeFromCluster,
  restoreAdopted,
  retireReplaced,
  stopAgent,
  stopAndSave,
} from '../handover.ts';
import {
  gatherIdentity,
  hasRegistered,
  isRegistrationRecorded,
  recordRegistration,
  restoreClusterId,
} from '../identity.ts';
import { labelledAgents, PREVIOUS, REPLACED, readAgent, specToRestore } from '../live.ts';
import { AGENT, type AgentSpec, agentObjects, isForeign, revisionOf } from '../manifests.ts';
import { enforceGuard, guardInForce, guardObjects } from '../monitoring-guard.ts';
import { digestRunBy, runnableSpec } from '../node-images.ts';
import { awaitRegistration, findAgentPod, getRegistration, replaceFailedPod } from '../registration.ts';
import type { AgentDriver } from '../rollout.ts';
import { specInForce, specOf, wantedRelease, wantedSpec } from '../spec.ts';
import { besideChart, chartSettings, installChart, isChartCurrent, prepareChart } from './chart.ts';

/** With `hasNewNodes`, any image on a node was pulled during this run. */
export function clusterDriver(cluster: Cluster, settings: Settings, hasNewNodes = false): AgentDriver<AgentSpec> {
  const { namespace } = settings;
  const release = settings.agentVia === 'helm' ? wantedRelease(settings) : undefined;
  const findAgentRelease = (kube: Kube) => findRelease(kube, { name: AGENT, namespace });
  /** Whether this run started the pod. If so, a failure of the pod does not come from an earlier run. */
  let isNewPod = false;

  const install = async (spec: AgentSpec, release: string | undefined, context: StepContext): Promise<void> => {
    const kube = await cluster.kube(context.signal);
    const { deployment, sources } = await readAgent(kube, namespace);
    // Helm does not adopt objects that it did not create, and a Deployment's selector is immutable.
    if (isOtherRuntime(await findAgentRelease(kube), release)) {
      // The objects that are about to be deleted may have the only copy of the token and the CA, so they are saved
      // first.
      if (deployment) await stopAndSave(kube, { deployment, sources }, agentObjects(spec), context);
      await removeFromCluster(cluster, settings, context, [PREVIOUS.name, REPLACED.name]);
    }
    await gatherIdentity(kube, namespace);
    await Promise.all([enforceGuard(kube, spec, context.signal), restoreClusterId(cluster, namespace, context)]);
    await (release ? installChart(spec, release, cluster, settings, context) : applyAll(kube, agentObjects(spec)));
    const installed = await requireDeployment(kube, namespace);
    isNewPod = installed.metadata.uid !== deployment?.metadata.uid || revisionOf(installed) !== revisionOf(deployment);
  };

  return {
    title: release ? "Install the PipeOps agent's chart" : 'Deploy the PipeOps agent',

    async isDeployed({ signal }) {
      const kube = await cluster.kube(signal);
      const [spec, installed] = await Promise.all([wantedSpec(kube, cluster, settings), findAgentRelease(kube)]);
      if (release) await refuseAdoption(kube, settings);
      const objects = [...(release ? besideChart(spec) : agentObjects(spec)), ...guardObjects(spec)];
      if (isOtherRuntime(installed, release) || (await outOfDate(kube, objects)).length > 0) return false;
      return !release || isChartCurrent(kube, installed, spec, release);
    },

    async prepare(context) {
      const kube = await cluster.kube(context.signal);
      const wanted = await wantedSpec(kube, cluster, settings);
      if (!wanted.token) {
        throw new SlipwayError('token-missing', 'No PipeOps token is set, and none is stored in the cluster.', {
          fix: 'Export PIPEOPS_TOKEN, or pass --token-file, and run the same command.',
        });
      }
      await ensureNamespace(kube, namespace);
      const spec = await runnableSpec(kube, wanted, !settings.offline && !hasNewNodes, context);
      if (release) await inScratchDirectory((directory) => prepareChart(directory, spec, release, settings, context));
      return spec;
    },

    async snapshot(spec, context) {
      const kube = await cluster.kube(context.signal);
      const [live, installed] = await Promise.all([readAgent(kube, namespace), findAgentRelease(kube)]);
      const { deployment, sources } = live;
      // A release that was upgraded by hand is still Slipway's.
      if (deployment && isForeign(deployment) && !installed?.scope) {
        await (await cluster.receipt()).record(ADOPTED);
        return stopAndSave(kube, { deployment, sources }, agentObjects(spec), context);
      }
      // A Deployment without a UID is the saved copy of an agent that has already been stopped.
      if (!deployment?.metadata.uid) return;
      const previous = installed?.scope ? chartSettings(installed) : specInForce(live, settings);
      if (!previous || Bun.deepEquals(previous, { ...spec, release })) return;
      // Settings that have registered before are saved, even if the agent is disconnected by an outage right now.
      if (
        (await hasRegistered(cluster, deployment)) ||
        (await getRegistration(kube, deployment)).state === 'registered'
      )
        await PREVIOUS.save(kube, namespace, { ...previous, ranAs: digestRunBy(await findAgentPod(kube, deployment)) });
    },

    async hasSnapshot({ signal }) {
      const kube = await cluster.kube(signal);
      return !!((await readAdopted(kube, namespace)) ?? (await PREVIOUS.read(kube, namespace)));
    },

    async deploy(spec, context) {
      await install(spec, release, context);
      if (!settings.verify) await retireReplaced(await cluster.kube(context.signal), namespace);
    },

    async health(context) {
      const kube = await cluster.kube(context.signal);
      const deployment = await requireDeployment(kube, namespace);
      if (!isNewPod) await replaceFailedPod(kube, deployment, () => restoreClusterId(cluster, namespace, context));
      await awaitRegistration(kube, deployment, context);
    },

    async restore(context) {
      const kube = await cluster.kube(context.signal);
      const failed = await kube.get(DEPLOYMENTS, AGENT, namespace);
      const failedAs = failed && digestRunBy(await findAgentPod(kube, failed));
      const [adopted, previous] = await Promise.all([readAdopted(kube, namespace), PREVIOUS.read(kube, namespace)]);
      if (adopted) {
        if (failed) await stopAgent(kube, failed, context);
        await removeAll(kube, [...agentObjects(specOf(settings)), ...(await guardInForce(kube))]);
        await restoreAdopted(kube, adopted, failedAs);
        isNewPod = true;
      } else if (previous) {
        secret(previous.token);
        await install(specToRestore(previous, failedAs), previous.release, context);
      }
      await Promise.all([PREVIOUS.drop(kube, namespace), REPLACED.drop(kube, namespace)]);
    },

    async commit(context) {
      const kube = await cluster.kube(context.signal);
      await retireReplaced(kube, namespace);
      await recordRegistration(cluster, await requireDeployment(kube, namespace), context);
      await PREVIOUS.drop(kube, namespace);
    },

    async isCommitted({ signal }) {
      const kube = await cluster.kube(signal);
      const deployment = await requireDeployment(kube, namespace);
      const [{ state }, recorded, ...snapshots] = await Promise.all([
        getRegistration(kube, deployment),
        isRegistrationRecorded(kube, cluster, deployment),
        PREVIOUS.read(kube, namespace),
        REPLACED.read(kube, namespace),
      ]);
      return state === 'registered' && recorded && !snapshots.some(Boolean);
    },
  };
}

/**
 * A release that Slipway did not install is not another runtime. The manifest runtime adopts it, and the Helm one
 * refuses.
 */
function isOtherRuntime(installed: InstalledRelease | undefined, release: string | undefined): boolean {
  return release ? !installed : !!installed?.scope;
}

/** Only the manifest runtime can adopt an agent. */
async function refuseAdoption(kube: Kube, settings: Settings): Promise<void> {
  const [parts, live] = await Promise.all([findAgentParts(kube, settings), readAgent(kube, settings.namespace)]);
  refuseForeignAgents(parts.deployments.concat(live.deployment ?? []));
}

/** An adopted agent that was restored may have another name. */
async function requireDeployment(kube: Kube, namespace: string): Promise<Deployment> {
  const deployment = (await kube.get(DEPLOYMENTS, AGENT, namespace)) ?? (await labelledAgents(kube, namespace))[0];
  if (deployment) return deployment;
  throw new SlipwayError('agent-missing', "The agent's Deployment has been deleted.", {
    fix: 'Run `slipway install`.',
  });
}
