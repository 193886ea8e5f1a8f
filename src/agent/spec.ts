import { readCaFile } from '../download/trust.ts';
import { PINNED } from '../download/versions.ts';
import { secret } from '../engine/redact.ts';
import { withoutUnset } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { decodeSecret } from '../kube/objects.ts';
import { settingNamed } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import {
  type AgentConfig,
  agentSettingsInForce,
  caInForce,
  configOf,
  isPublicInForce,
  type LiveAgent,
  readAgent,
  reportsMonitoring,
  variablesOf,
} from './live.ts';
import { type AgentSpec, CARRIED_KEY, type Carried, CONFIG_DIRECTORY, imageOf, isForeign } from './manifests.ts';
import { canGuard } from './monitoring-guard.ts';
import { routingMode } from './routing.ts';
import { busyboxOf, wantedBusybox } from './supervisor.ts';

/**
 * The agent that the settings describe for this cluster. The token is empty if neither the settings nor the cluster has
 * one.
 */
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

/** Returns the CA from --ca-file, or else the CA in use, unless `--unset ca-file` was passed. */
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

/** The vendor's release that the chart comes from: `v0.0.238`, or `latest`. */
export function wantedRelease({ agentRelease }: Settings): string {
  return agentRelease ?? PINNED.agent;
}

/** These variables are not carried over: Slipway sets them, they name the old agent's state, or they have no effect. */
const VARIABLES_LEFT =
  /^(ENABLE_INGRESS_SYNC|AGENT_ID|PIPEOPS_(TOKEN|API_URL|CLUSTER_NAME|AGENT_ID|AUTO_INSTALL_COMPONENTS|ENABLE_STATE_PERSISTENCE|(STATE|REGISTRATION|POD|NODE)_\w+))$/;
/** These sections are not carried over for the same reasons. `kubernetes` and `encryption` may also contain secrets. */
const SECTIONS_LEFT = ['logging', 'state', 'registration', 'upgrade', 'encryption', 'kubernetes'];
const OUR_MOUNTS = [CONFIG_DIRECTORY, '/tmp'];

/** The configuration of an adopted agent for which Slipway has no setting. */
function carriedInForce(live: LiveAgent): Carried | undefined {
  if (live.deployment && isForeign(live.deployment)) return carriedFrom(live);
  const stored = live.config?.data?.[CARRIED_KEY];
  return stored ? { ...JSON.parse(stored), variables: furtherVariables(decodeSecret(live.secret)) } : undefined;
}

function carriedFrom(live: LiveAgent): Carried {
  const { containers, volumes = [], ...pod } = live.deployment?.spec?.template.spec ?? { containers: [] };
  const { imagePullSecrets, nodeSelector, tolerations, affinity, priorityClassName, hostAliases, dnsConfig } = pod;
  const { resources, volumeMounts = [] } = containers[0] ?? {};
  // The volumes are renamed, so that they cannot conflict with Slipway's volumes.
  const renamed = <T extends { name: string }>(each: T): T => ({ ...each, name: `adopted-${each.name}`.slice(0, 63) });
  const mounts = volumeMounts.filter(
    ({ mountPath }) => !OUR_MOUNTS.includes(mountPath) && mountPath !== `${CONFIG_DIRECTORY}/config.yaml`,
  );
  const carried = {
    config: withoutOwnKeys(configOf(live)),
    pod: { imagePullSecrets, nodeSelector, tolerations, affinity, priorityClassName, hostAliases, dnsConfig },
    resources: resources?.limits || resources?.requests ? resources : undefined,
    volumes: volumes.filter(({ name }) => mounts.some((mount) => mount.name === name)).map(renamed),
    mounts: mounts.map(renamed),
  };
  return { ...JSON.parse(JSON.stringify(carried)), variables: furtherVariables(variablesOf(live)) };
}

function withoutOwnKeys(config: AgentConfig): AgentConfig {
  const kept = Object.fromEntries(Object.entries(config).filter(([name]) => !SECTIONS_LEFT.includes(name)));
  const { agent, pipeops } = kept as Record<string, Record<string, object> | undefined>;
  // The CA is moved to Slipway's own file, which `--unset ca-file` can remove.
  const tls = pipeops?.tls && { ...pipeops.tls, ca_file: undefined };
  return { ...kept, agent: { ...agent, id: undefined }, pipeops: { ...pipeops, token: undefined, tls } };
}

function furtherVariables(variables: Record<string, string>): Record<string, string> {
  const names = Object.keys(variables).filter((name) => !VARIABLES_LEFT.test(name));
  for (const name of names) if (/TOKEN|SECRET|PASSWORD/i.test(name)) secret(variables[name] ?? '');
  return Object.fromEntries(names.sort().map((name) => [name, variables[name] ?? '']));
}
