import { readCaFile } from '../../download/trust.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { secret } from '../../engine/redact.ts';
import { type Activity, doneIf, type Step } from '../../engine/step.ts';
import { within } from '../../engine/wait.ts';
import { applyAll, ensureNamespace, outOfDate } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { CLUSTER_READY, type Cluster } from '../../kube/cluster.ts';
import { DEPLOYMENTS, type Deployment } from '../../kube/resources.ts';
import { settingNamed } from '../../settings/given.ts';
import type { Settings } from '../../settings/table.ts';
import { routingMode } from '../routing.ts';
import { deploymentIn, dropFallback, fallBack, readFallback, saveFallback } from './fallback.ts';
import { noteIdentity, readIdentity } from './identity.ts';
import { digestRunBy, imageOf } from './image.ts';
import { agentPod, linkOf, revisionOf } from './link.ts';
import { agentSettingsInForce, caInForce, isPublicInForce, type LiveAgent, readAgent } from './live.ts';
import { AGENT, type AgentSpec, agentObjects } from './manifests.ts';
import { awaitRegistration, replaceFailedPod } from './registration.ts';

export const AGENT_DEPLOYED = 'agent.deploy';
export const AGENT_VERIFIED = 'agent.verify';

/** In the cluster's receipt: the agent's revision that was last seen to register. */
const VERIFIED = 'agent';
const FALL_BACK_WITHIN_MS = 120_000;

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
    // With auto-install on, the agent replaces any release that it does not find deployed.
    needs: [CLUSTER_READY, ...(settings.autoInstall ? ['component.*'] : [])],
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      return doneIf((await outOfDate(kube, agentObjects(await wantedSpec(kube, cluster, settings)))).length === 0);
    },
    async apply({ signal }) {
      const kube = await cluster.kube(signal);
      const [spec, live] = await Promise.all([
        wantedSpec(kube, cluster, settings),
        readAgent(kube, namespace),
        ensureNamespace(kube, namespace),
      ]);
      const objects = agentObjects(spec);
      rolled = revisionOf(live.deployment) !== revisionOf(deploymentIn(objects));
      const previous = specInForce(live, settings);
      if (rolled && previous && live.deployment && (await hasWorked(cluster, kube, live)))
        await saveFallback(kube, { ...previous, ranAs: digestRunBy(await agentPod(kube, live.deployment)) });
      await applyAll(kube, objects);
    },
  };

  const verify: Step = {
    id: AGENT_VERIFIED,
    title: 'Wait for the agent to register with PipeOps',
    needs: [AGENT_DEPLOYED],
    async inspect({ signal }) {
      if (!settings.verify) return { skip: 'turned off by --no-verify' };
      const kube = await cluster.kube(signal);
      const deployment = await liveDeployment(kube);
      const [link, fallback, noted] = await Promise.all([
        linkOf(kube, deployment),
        readFallback(kube, namespace),
        isNoted(cluster, deployment),
      ]);
      return doneIf(link.state === 'registered' && !fallback && noted);
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const deployment = await liveDeployment(kube);
      if (!rolled) await replaceFailedPod(kube, deployment);
      try {
        await awaitRegistration(kube, deployment, context);
      } catch (error) {
        throw error instanceof SlipwayError ? await afterFallingBack(cluster, deployment, error, context) : error;
      }
      const details = { revision: revisionOf(deployment) ?? '' };
      await (await cluster.receipt()).record({ kind: VERIFIED, id: namespace, scope: 'app', details });
      await Promise.all([
        dropFallback(kube, namespace),
        readIdentity(kube, namespace).then((identity) => noteIdentity(context.receipt, identity)),
      ]);
    },
  };
  return [deploy, verify];
}

/** The agent that the settings ask for, on this cluster. */
export async function wantedSpec(kube: Kube, { offers }: Cluster, settings: Settings): Promise<AgentSpec> {
  const [routing, live] = await Promise.all([routingMode(kube, offers), readAgent(kube, settings.namespace)]);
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
    build: settings.agentDigest ? { digest: settings.agentDigest } : sameBuild,
    ca: trustedCa(settings, live),
    isPublic: routing === 'public',
  };
}

export function specOf({
  namespace,
  clusterName,
  apiUrl,
  agentImage,
  logLevel,
  ingressSync,
  autoInstall,
  token,
}: Settings): AgentSpec {
  return { namespace, clusterName, apiUrl, agentImage, logLevel, ingressSync, autoInstall, token: token ?? '' };
}

export function trustedCa({ caFile, unset }: Settings, live: LiveAgent = {}): string | undefined {
  if (caFile) return readCaFile(caFile);
  return unset.some((name) => settingNamed(name) === 'caFile') ? undefined : caInForce(live);
}

function specInForce(live: LiveAgent, settings: Settings): AgentSpec | undefined {
  const inForce = Object.entries(agentSettingsInForce(live)).filter(([, value]) => value !== undefined);
  if (!live.deployment || !live.secret) return undefined;
  return {
    ...specOf({ ...settings, ...Object.fromEntries(inForce) }),
    ca: caInForce(live),
    isPublic: isPublicInForce(live),
    build: imageOf(live.deployment).build,
  };
}

async function isNoted(cluster: Cluster, deployment: Deployment): Promise<boolean> {
  const noted = (await cluster.receipt()).find(VERIFIED, deployment.metadata.namespace ?? '');
  return !!noted && noted.details?.revision === revisionOf(deployment);
}

/** Settings that registered once are worth keeping, even if an outage has the agent cut off just now. */
async function hasWorked(cluster: Cluster, kube: Kube, { deployment }: LiveAgent): Promise<boolean> {
  return (
    !!deployment && ((await isNoted(cluster, deployment)) || (await linkOf(kube, deployment)).state === 'registered')
  );
}

async function afterFallingBack(
  cluster: Cluster,
  failed: Deployment,
  failure: SlipwayError,
  activity: Activity,
): Promise<SlipwayError> {
  const signal = within(FALL_BACK_WITHIN_MS, activity.signal);
  const kube = await cluster.kube(signal);
  const previous = await readFallback(kube, failed.metadata.namespace ?? '');
  if (!previous) return failure;
  secret(previous.token);
  return fallBack(kube, previous, failed, failure, { ...activity, signal });
}
