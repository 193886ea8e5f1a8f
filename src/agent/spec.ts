import { readCaFile } from '../download/trust.ts';
import { SlipwayError } from '../engine/errors.ts';
import { doneIf, type Step } from '../engine/step.ts';
import { withoutUnset } from '../engine/values.ts';
import { applyAll, ensureNamespace, outOfDate } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { DEPLOYMENTS, type Deployment } from '../kube/resources.ts';
import { settingNamed } from '../settings/overrides.ts';
import type { Settings } from '../settings/table.ts';
import { ADOPTED, retireReplaced, stopAndSave } from './adoption.ts';
import { carriedInForce } from './carried.ts';
import { deploymentIn } from './fallback.ts';
import { gatherIdentity, hasRegistered, isNoted, noteRegistration, restoreClusterId } from './identity.ts';
import { digestRunBy, imageOf } from './image.ts';
import {
  agentSettingsInForce,
  caInForce,
  isPublicInForce,
  type LiveAgent,
  readAgent,
  reportsMonitoring,
} from './live.ts';
import { AGENT, type AgentSpec, agentObjects, busyboxOf, isForeign, revisionOf, SPEC_SETTINGS } from './manifests.ts';
import { canGuard, guardObjects, raiseGuard } from './monitoring-guard.ts';
import { runnableSpec } from './node-images.ts';
import { findAgentPod, getRegistration, replaceFailedPod } from './registration.ts';
import { AGENT_DEPLOYED, registrationStep } from './rollout.ts';
import { routingMode } from './routing.ts';
import { PREVIOUS } from './snapshots.ts';
import { wantedBusybox } from './supervisor.ts';
import { isOnTrial, tryAgent } from './trial.ts';

export function agentSteps(cluster: Cluster, settings: Settings): Step[] {
  const { namespace } = settings;
  let rolled = false;
  const liveDeployment = async (kube: Kube): Promise<Deployment> => {
    const deployment = await kube.get(DEPLOYMENTS, AGENT, namespace);
    if (deployment) return deployment;
    throw new SlipwayError('agent-missing', "The agent's Deployment has been deleted.", {
      fix: 'Run `slipway install`.',
    });
  };

  const deploy: Step = {
    id: AGENT_DEPLOYED,
    title: 'Deploy the PipeOps agent',
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const spec = await wantedSpec(kube, cluster, settings);
      return doneIf((await outOfDate(kube, [...agentObjects(spec), ...guardObjects(spec)])).length === 0);
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const [wanted, live] = await Promise.all([
        wantedSpec(kube, cluster, settings),
        readAgent(kube, namespace),
        ensureNamespace(kube, namespace),
      ]);
      const [spec] = await Promise.all([
        runnableSpec(kube, wanted, settings, context),
        raiseGuard(kube, wanted, context.signal),
      ]);
      const objects = agentObjects(spec);
      rolled = revisionOf(live.deployment) !== revisionOf(deploymentIn(objects));
      const { deployment, sources } = live;
      const previous = specInForce(live, settings);
      if (deployment && isForeign(deployment)) {
        await (await cluster.receipt()).record(ADOPTED);
        await stopAndSave(kube, { deployment, sources }, objects, context);
      } else if (rolled && previous && deployment && (await hasWorked(cluster, kube, live))) {
        await PREVIOUS.save(kube, namespace, { ...previous, ranAs: digestRunBy(await findAgentPod(kube, deployment)) });
      }
      await (live.state ? restoreClusterId(cluster, namespace, context) : gatherIdentity(kube, namespace));
      await applyAll(kube, objects);
      if (!settings.verify) await retireReplaced(kube, namespace);
    },
  };

  const verify = registrationStep(settings, {
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const deployment = await liveDeployment(kube);
      const [link, onTrial, noted] = await Promise.all([
        getRegistration(kube, deployment),
        isOnTrial(kube, namespace),
        isNoted(kube, cluster, deployment),
      ]);
      return doneIf(link.state === 'registered' && !onTrial && noted);
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const deployment = await liveDeployment(kube);
      if (!rolled) await replaceFailedPod(kube, deployment, () => restoreClusterId(cluster, namespace, context));
      await tryAgent(kube, deployment, settings, context);
      await retireReplaced(kube, namespace);
      await Promise.all([noteRegistration(cluster, deployment, context), PREVIOUS.drop(kube, namespace)]);
    },
  });
  return [deploy, verify];
}

/** The agent that the settings ask for, on this cluster. */
export async function wantedSpec(kube: Kube, { capabilities }: Cluster, settings: Settings): Promise<AgentSpec> {
  const [live, routing, isGuarded] = await Promise.all([
    readAgent(kube, settings.namespace),
    settings.ingressSync && routingMode(kube, capabilities),
    settings.reportMonitoring && canGuard(kube),
  ]);
  const token = settings.token ?? agentSettingsInForce(live).token;
  if (!token && !settings.dryRun) {
    throw new SlipwayError('token-missing', 'There is no PipeOps token, here or in the cluster.', {
      fix: 'Export PIPEOPS_TOKEN, or give --token-file, and run the same command.',
    });
  }
  const inForce = imageOf(live.deployment);
  const sameBuild = inForce.image === settings.agentImage ? inForce.build : undefined;
  return {
    ...specOf({ ...settings, token }),
    build: settings.agentDigest
      ? { digest: settings.agentDigest, ...(!settings.offline && { pinned: true }) }
      : sameBuild,
    carried: carriedInForce(live),
    ca: trustedCa(settings, caInForce(live)),
    isPublic: routing === 'public',
    reportsMonitoring: isGuarded || undefined,
  };
}

export function specOf(settings: Settings): AgentSpec {
  const picked = Object.fromEntries(SPEC_SETTINGS.map((key) => [key, settings[key]])) as Pick<
    Settings,
    (typeof SPEC_SETTINGS)[number]
  >;
  return { ...picked, busyboxImage: wantedBusybox(settings), token: settings.token ?? '' };
}

/** The CA that was given, else the one in force unless it is to be forgotten. */
export function trustedCa({ caFile, unset }: Settings, inForce?: string): string | undefined {
  if (caFile) return readCaFile(caFile);
  return unset.some((name) => settingNamed(name) === 'caFile') ? undefined : inForce;
}

function specInForce(live: LiveAgent, settings: Settings): AgentSpec | undefined {
  const inForce = withoutUnset(agentSettingsInForce(live));
  if (!live.deployment || !live.secret) return undefined;
  return {
    ...specOf({ ...settings, ...inForce }),
    carried: carriedInForce(live),
    ca: caInForce(live),
    isPublic: isPublicInForce(live),
    busyboxImage: busyboxOf(live.deployment),
    reportsMonitoring: reportsMonitoring(live) || undefined,
    build: imageOf(live.deployment).build,
  };
}

/** Settings that registered once are worth keeping, even if an outage has the agent cut off just now. */
async function hasWorked(cluster: Cluster, kube: Kube, { deployment }: LiveAgent): Promise<boolean> {
  return (
    !!deployment &&
    ((await hasRegistered(cluster, deployment)) || (await getRegistration(kube, deployment)).state === 'registered')
  );
}
