import { readCaFile } from '../download/trust.ts';
import { withoutUnset } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { settingNamed } from '../settings/overrides.ts';
import type { Settings } from '../settings/table.ts';
import { carriedInForce } from './carried.ts';
import { imageOf } from './image.ts';
import {
  agentSettingsInForce,
  caInForce,
  isPublicInForce,
  type LiveAgent,
  readAgent,
  reportsMonitoring,
} from './live.ts';
import type { AgentSpec } from './manifests.ts';
import { canGuard } from './monitoring-guard.ts';
import { routingMode } from './routing.ts';
import { busyboxOf, wantedBusybox } from './supervisor.ts';

/** The agent that the settings ask for, on this cluster. Its token is empty if there is none, here or there. */
export async function wantedSpec(kube: Kube, { capabilities }: Cluster, settings: Settings): Promise<AgentSpec> {
  const [live, routing, isGuarded] = await Promise.all([
    readAgent(kube, settings.namespace),
    settings.ingressSync && routingMode(kube, capabilities),
    settings.reportMonitoring && canGuard(kube),
  ]);
  const token = settings.token ?? agentSettingsInForce(live).token;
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
  const { namespace, clusterName, apiUrl, agentImage, logLevel, ingressSync, autoInstall, token = '' } = settings;
  const busyboxImage = wantedBusybox(settings);
  return { namespace, clusterName, apiUrl, agentImage, logLevel, ingressSync, autoInstall, busyboxImage, token };
}

/** The CA that was given, else the one in force unless it is to be forgotten. */
export function trustedCa({ caFile, unset }: Settings, inForce?: string): string | undefined {
  if (caFile) return readCaFile(caFile);
  return unset.some((name) => settingNamed(name) === 'caFile') ? undefined : inForce;
}

export function specInForce(live: LiveAgent, settings: Settings): AgentSpec | undefined {
  const inForce = withoutUnset(agentSettingsInForce(live));
  if (!live.deployment || !live.secret) return undefined;
  return {
    ...specOf({ ...settings, ...inForce }),
    carried: carriedInForce(live),
    ca: caInForce(live),
    isPublic: isPublicInForce(live),
    busyboxImage: busyboxOf(live.deployment.spec?.template),
    reportsMonitoring: reportsMonitoring(live) || undefined,
    build: imageOf(live.deployment).build,
  };
}
