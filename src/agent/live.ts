import { secret } from '../engine/redact.ts';
import { valueAt } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import { hasStatus } from '../kube/connection.ts';
import { decodeSecret } from '../kube/objects.ts';
import { CONFIG_MAPS, type ConfigMap, DEPLOYMENTS, type Deployment, SECRETS, type Secret } from '../kube/resources.ts';
import type { Overrides } from '../settings/overrides.ts';
import { isForeign } from './adoption/origin.ts';
import { readReplaced } from './adoption/replaced.ts';
import { imageOf } from './image.ts';
import { AGENT, AGENT_CONFIG, AGENT_STATE, REPORTS_MONITORING } from './manifests.ts';
import { configOf, fileOf, flagOf, type PodInputs, sourcesNamedBy, variablesOf } from './pod-inputs.ts';

/** What the vendor's manifest has wherever the user did not put a token, and their `sed` recipe replaces. */
export const TOKEN_PLACEHOLDER = 'your-token-here';

/** The agent as it is in a cluster, whoever put it there. Any part may be missing. */
export interface LiveAgent extends PodInputs {
  secret?: Secret;
  config?: ConfigMap;
  state?: ConfigMap;
}

export async function readAgent(kube: Kube, namespace: string): Promise<LiveAgent> {
  const [usual, configSecret, config, state] = await Promise.all([
    kube.get(DEPLOYMENTS, AGENT, namespace),
    kube.get(SECRETS, AGENT_CONFIG, namespace),
    kube.get(CONFIG_MAPS, AGENT_CONFIG, namespace),
    kube.get(CONFIG_MAPS, AGENT_STATE, namespace),
  ]);
  const found = { secret: configSecret, config, state };
  if (usual && !isForeign(usual))
    return { ...found, deployment: usual, sources: [configSecret ?? [], config ?? []].flat() };

  const deployment = usual ?? (await labelledAgents(kube, namespace))[0];
  // A takeover that was cut short may have left no agent at all.
  if (!deployment) return { ...found, ...(await readReplaced(kube, namespace)) };
  const sources = await Promise.all(sourcesNamedBy(deployment).map((source) => kube.read(source)));
  return { ...found, deployment, sources: sources.flatMap((source) => source ?? []) };
}

/** The agent of that namespace, or failing that of any other: they would share one ClusterRoleBinding. */
export async function findAgent(kube: Kube, namespace: string): Promise<LiveAgent> {
  const here = await readAgent(kube, namespace);
  if (here.deployment) return here;
  const lists = await Promise.all([
    kube.list(DEPLOYMENTS, { fields: `metadata.name=${AGENT}` }),
    labelledAgents(kube),
  ]).catch((error) => {
    if (!hasStatus(error, 403)) throw error;
    return [];
  });
  const elsewhere = lists.flat()[0]?.metadata.namespace;
  return elsewhere ? readAgent(kube, elsewhere) : here;
}

/** What the agent runs with. This outranks any receipt, so a change that was rolled back is not remembered. */
export function agentSettingsInForce(live: LiveAgent): Overrides {
  const { deployment } = live;
  const stored = decodeSecret(live.secret);
  // The chart's Secret has the token under another key.
  const variables: Record<string, string | undefined> = deployment
    ? variablesOf(live)
    : { PIPEOPS_TOKEN: stored.token, ...stored };
  const config = configOf(live);
  // In the agent's own order.
  const valuesOf = (flag: string, variable: string, ...key: string[]): string[] =>
    [flagOf(live, flag), variables[variable], valueAt(config, ...key)].flatMap((value) =>
      (value ?? '') === '' ? [] : String(value),
    );
  const tokens = valuesOf('token', 'PIPEOPS_TOKEN', 'pipeops', 'token').filter((token) => token !== TOKEN_PLACEHOLDER);
  const [sync = 'true'] = valuesOf('', 'ENABLE_INGRESS_SYNC', 'agent', 'enable_ingress_sync');
  return {
    token: tokens.map((token) => secret(token.trim()))[0],
    apiUrl: valuesOf('pipeops-url', 'PIPEOPS_API_URL', 'pipeops', 'api_url')[0],
    clusterName: valuesOf('cluster-name', 'PIPEOPS_CLUSTER_NAME', 'agent', 'cluster_name')[0],
    ...(deployment && {
      namespace: deployment.metadata.namespace,
      agentImage: imageOf(deployment).image,
      logLevel: flagOf(live, 'log-level') as Overrides['logLevel'],
      ingressSync: /^(true|t|1)$/i.test(sync),
      autoInstall: variables.PIPEOPS_AUTO_INSTALL_COMPONENTS === 'true',
    }),
  };
}

/** The CA that the agent was given, which a run from another machine has no file for. */
export function caInForce(live: LiveAgent): string | undefined {
  const path = valueAt(configOf(live), 'pipeops', 'tls', 'ca_file') as string | undefined;
  return fileOf(live, path) ?? live.config?.data?.['ca.crt'];
}

export function isPublicInForce(live: LiveAgent): boolean {
  return valueAt(configOf(live), 'tunnels', 'routing', 'force_tunnel_mode') === false;
}

export function reportsMonitoring({ deployment }: LiveAgent): boolean {
  return !!deployment?.spec?.template.metadata?.annotations?.[REPORTS_MONITORING];
}

/** The chart names its Deployment after the release. */
function labelledAgents(kube: Kube, namespace?: string): Promise<Deployment[]> {
  return kube.list(DEPLOYMENTS, { namespace, labels: `app.kubernetes.io/name=${AGENT}` });
}
