import { parse } from 'yaml';
import { secret } from '../../engine/redact.ts';
import type { Kube } from '../../kube/client.ts';
import { decodeSecret } from '../../kube/objects.ts';
import {
  CONFIG_MAPS,
  type ConfigMap,
  DEPLOYMENTS,
  type Deployment,
  SECRETS,
  type Secret,
} from '../../kube/resources.ts';
import type { Given } from '../../settings/given.ts';
import { imageOf } from './image.ts';
import { AGENT, AGENT_CONFIG, AGENT_STATE } from './manifests.ts';

/** The agent as it is in a cluster. Any part may be missing. */
export interface LiveAgent {
  deployment?: Deployment;
  secret?: Secret;
  config?: ConfigMap;
  state?: ConfigMap;
}

export async function readAgent(kube: Kube, namespace: string): Promise<LiveAgent> {
  const [deployment, configSecret, config, state] = await Promise.all([
    kube.get(DEPLOYMENTS, AGENT, namespace),
    kube.get(SECRETS, AGENT_CONFIG, namespace),
    kube.get(CONFIG_MAPS, AGENT_CONFIG, namespace),
    kube.get(CONFIG_MAPS, AGENT_STATE, namespace),
  ]);
  return { deployment, secret: configSecret, config, state };
}

/** What the agent runs with. This outranks any receipt, so a change that was rolled back is not remembered. */
export function agentSettingsInForce({ deployment, secret: configSecret }: LiveAgent): Given {
  const container = deployment?.spec?.template.spec?.containers[0];
  const stored = decodeSecret(configSecret);
  const variable = (name: string): string | undefined =>
    container?.env?.find((each) => each.name === name)?.value ?? stored[name];
  const isOn = (name: string): boolean | undefined =>
    variable(name) === undefined ? undefined : variable(name) === 'true';
  return {
    token: secret(stored.PIPEOPS_TOKEN ?? stored.token ?? '') || undefined,
    apiUrl: variable('PIPEOPS_API_URL'),
    clusterName: variable('PIPEOPS_CLUSTER_NAME'),
    agentImage: imageOf(deployment).image,
    logLevel: container?.args?.find((word) => word.startsWith('--log-level='))?.split('=')[1] as Given['logLevel'],
    ingressSync: isOn('ENABLE_INGRESS_SYNC'),
    autoInstall: isOn('PIPEOPS_AUTO_INSTALL_COMPONENTS'),
  };
}

/** The CA that the agent was given, which a run from another machine has no file for. */
export function caInForce({ config }: LiveAgent): string | undefined {
  return config?.data?.['ca.crt'];
}

export function isPublicInForce({ config }: LiveAgent): boolean {
  return (
    parse(config?.data?.['config.yaml'] ?? '', { logLevel: 'silent' })?.tunnels?.routing?.force_tunnel_mode === false
  );
}
