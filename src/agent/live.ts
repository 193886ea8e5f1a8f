import { posix } from 'node:path';
import { secret } from '../engine/redact.ts';
import { isMap, valueAt } from '../engine/values.ts';
import { isLatest } from '../host/image-name.ts';
import { readAll } from '../kube/apply.ts';
import { type Kube, unlessForbidden } from '../kube/client.ts';
import {
  CONFIG_MAPS,
  type ConfigMap,
  DEPLOYMENTS,
  type Deployment,
  decodeSecret,
  encodeSecret,
  type KubeObject,
  named,
  OURS,
  SECRETS,
  type Secret,
} from '../kube/objects.ts';
import type { Overrides } from '../settings/resolve.ts';
import {
  AGENT,
  AGENT_CONFIG,
  AGENT_STATE,
  type AgentSpec,
  imageOf,
  isForeign,
  REPORTS_MONITORING,
} from './manifests.ts';

/** The placeholder for the token in the vendor's manifest. The vendor's `sed` command replaces it. */
export const TOKEN_PLACEHOLDER = 'your-token-here';

/** The agent's current objects in a cluster, regardless of who installed it. Any part may be missing. */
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
  // After an interrupted takeover, there may be no agent at all.
  if (!deployment) return { ...found, ...(await REPLACED.read(kube, namespace)) };
  return { ...found, deployment, sources: await readAll(kube, sourcesNamedBy(deployment)) };
}

/** Finds the agent in that namespace, or else in any other, since two agents would share one ClusterRoleBinding. */
export async function findAgent(kube: Kube, namespace: string): Promise<LiveAgent> {
  const here = await readAgent(kube, namespace);
  if (here.deployment) return here;
  const lists = [kube.list(DEPLOYMENTS, { fields: `metadata.name=${AGENT}` }), labelledAgents(kube)];
  const elsewhere = (await unlessForbidden(Promise.all(lists)))?.flat()[0]?.metadata.namespace;
  return elsewhere ? readAgent(kube, elsewhere) : here;
}

/** The settings of the running agent. They take precedence over any receipt, so a rolled-back change is not reused. */
export function agentSettingsInForce(live: LiveAgent): Overrides {
  const { deployment } = live;
  const stored = decodeSecret(live.secret);
  // The chart's Secret has the token under another key.
  const variables: Record<string, string | undefined> = deployment
    ? variablesOf(live)
    : { PIPEOPS_TOKEN: stored.token, ...stored };
  const config = configOf(live);
  // The order of precedence is the same as in the agent: flag, environment variable, configuration file.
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

/** The CA that the agent uses. A run from another machine does not have the CA file. */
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
export function labelledAgents(kube: Kube, namespace?: string): Promise<Deployment[]> {
  return kube.list(DEPLOYMENTS, { namespace, labels: `app.kubernetes.io/name=${AGENT}` });
}

// These functions read the inputs of an agent's container, regardless of how its Deployment was written.

/** A Deployment with the Secrets and ConfigMaps that it refers to. */
export interface PodInputs {
  deployment?: Deployment;
  sources?: KubeObject[];
}

export type AgentConfig = Record<string, unknown>;

const containerOf = (deployment: Deployment | undefined) => deployment?.spec?.template.spec?.containers[0];

function sourcesNamedBy(deployment: Deployment): KubeObject[] {
  const { env = [], envFrom = [] } = containerOf(deployment) ?? {};
  const volumes = deployment.spec?.template.spec?.volumes ?? [];
  const secrets = [
    ...envFrom.map(({ secretRef }) => secretRef?.name),
    ...env.map(({ valueFrom }) => valueFrom?.secretKeyRef?.name),
    ...volumes.map(({ secret }) => secret?.secretName),
  ];
  const maps = [
    ...envFrom.map(({ configMapRef }) => configMapRef?.name),
    ...env.map(({ valueFrom }) => valueFrom?.configMapKeyRef?.name),
    ...volumes.map(({ configMap }) => configMap?.name),
  ];
  const { namespace } = deployment.metadata;
  return [
    ...[...new Set(secrets)].flatMap((name) => (name ? named(SECRETS, name, namespace) : [])),
    ...[...new Set(maps)].flatMap((name) => (name ? named(CONFIG_MAPS, name, namespace) : [])),
  ];
}

/** Omits variables that differ between pods, and empty variables, which the agent treats as unset. */
export function variablesOf(inputs: PodInputs): Record<string, string> {
  const { env = [], envFrom = [] } = containerOf(inputs.deployment) ?? {};
  const whole = envFrom.flatMap(({ secretRef, configMapRef, prefix = '' }) =>
    Object.entries(dataOf(inputs, secretRef?.name, configMapRef?.name)).map(([name, value]) => [prefix + name, value]),
  );
  const single = env.map(({ name, value, valueFrom: { secretKeyRef, configMapKeyRef } = {} }) => [
    name,
    value ?? dataOf(inputs, secretKeyRef?.name, configMapKeyRef?.name)[(secretKeyRef ?? configMapKeyRef)?.key ?? ''],
  ]);
  const all: Record<string, string> = Object.fromEntries([...whole, ...single]);
  return Object.fromEntries(Object.entries(all).filter(([, value]) => value));
}

export function flagOf({ deployment }: PodInputs, name: string): string | undefined {
  const { command = [], args = [] } = containerOf(deployment) ?? {};
  const words = [...command, ...args];
  const at = words.findLastIndex((word) => word === `--${name}` || word.startsWith(`--${name}=`));
  return at < 0 ? undefined : words[at]?.slice(`--${name}=`.length) || words[at + 1];
}

/** The content of a file in the container, if it is mounted from a Secret or ConfigMap. */
function fileOf(inputs: PodInputs, path: string | undefined): string | undefined {
  const volumes = inputs.deployment?.spec?.template.spec?.volumes ?? [];
  for (const { name, mountPath, subPath = '' } of path ? (containerOf(inputs.deployment)?.volumeMounts ?? []) : []) {
    const { secret, configMap } = volumes.find((volume) => volume.name === name) ?? {};
    const inVolume = posix.join(subPath, posix.relative(mountPath, path ?? ''));
    const key = (secret ?? configMap)?.items?.find((item) => item.path === inVolume)?.key ?? inVolume;
    const text = dataOf(inputs, secret?.secretName, configMap?.name)[key];
    if (text !== undefined) return text;
  }
  return undefined;
}

/** A missing or malformed file is treated as empty, as the agent treats it. */
export function configOf(inputs: PodInputs): AgentConfig {
  try {
    // Bun's parser is used, since the first call of the YAML library takes about 5% of a rerun.
    const config = Bun.YAML.parse(fileOf(inputs, flagOf(inputs, 'config')) ?? '');
    return isMap(config) ? config : {};
  } catch {
    return {};
  }
}

function dataOf({ sources = [] }: PodInputs, secretName?: string, mapName?: string): Record<string, string> {
  const find = (kind: string, name?: string) =>
    sources.find((each) => each.kind === kind && each.metadata.name === name) as ConfigMap | undefined;
  return secretName ? decodeSecret(find(SECRETS.kind, secretName)) : (find(CONFIG_MAPS.kind, mapName)?.data ?? {});
}

// The agent to roll back to. It is stored in the cluster, so that nothing is lost if the run is killed.

export type PreviousSettings = AgentSpec & {
  /** The digest of the image that worked. Its tag may now point to another image. */
  ranAs?: string;
  /** The chart's release version, for an agent that Helm installed. */
  release?: string;
};

export interface Replaced {
  deployment: Deployment;
  sources: KubeObject[];
  /** The other objects that Slipway's agent replaces with objects of the same name. */
  displaced: KubeObject[];
  /** The digest of the image that it ran. */
  ranAs?: string;
}

class SnapshotSecret<T> {
  constructor(
    readonly name: string,
    private readonly key: string,
  ) {}

  async read(kube: Kube, namespace: string): Promise<T | undefined> {
    const text = decodeSecret(await kube.get(SECRETS, this.name, namespace))[this.key];
    return text ? JSON.parse(text) : undefined;
  }

  async save(kube: Kube, namespace: string, snapshot: T): Promise<void> {
    const data = encodeSecret({ [this.key]: JSON.stringify(snapshot) });
    await kube.apply({ ...SECRETS, metadata: { name: this.name, namespace, labels: OURS }, data });
  }

  drop(kube: Kube, namespace: string): Promise<void> {
    return kube.remove(named(SECRETS, this.name, namespace));
  }
}

/** The last working settings, kept until the agent has registered with the new settings. */
export const PREVIOUS = new SnapshotSecret<PreviousSettings>('pipeops-agent-previous', 'settings');
/** The objects of an agent that is being adopted or moved to another runtime, kept until that change is complete. */
export const REPLACED = new SnapshotSecret<Replaced>('pipeops-agent-replaced', 'objects');

/** If the failed pod ran another build of `latest`, that build may be what failed, so the previous digest is pinned. */
export function specToRestore({ ranAs, release: _, ...spec }: PreviousSettings, failedAs?: string): AgentSpec {
  const mayHaveMoved = !!ranAs && isLatest(spec.agentImage) && failedAs !== ranAs;
  return mayHaveMoved ? { ...spec, build: { digest: ranAs, pinned: true } } : spec;
}
