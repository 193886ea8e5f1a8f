// What an agent's container is given, however its Deployment was written.
import { posix } from 'node:path';
import { isMap } from '../engine/values.ts';
import { decodeSecret, type KubeObject, named } from '../kube/objects.ts';
import { CONFIG_MAPS, type ConfigMap, type Deployment, SECRETS } from '../kube/resources.ts';

/** A Deployment with the Secrets and ConfigMaps that it refers to. */
export interface PodInputs {
  deployment?: Deployment;
  sources?: KubeObject[];
}

export type AgentConfig = Record<string, unknown>;

const containerOf = (deployment: Deployment | undefined) => deployment?.spec?.template.spec?.containers[0];

export function sourcesNamedBy(deployment: Deployment): KubeObject[] {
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

/** Without those that differ from pod to pod, and the empty ones, which the agent takes for unset. */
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

/** The text at a path in the container, if a Secret or ConfigMap puts it there. */
export function fileOf(inputs: PodInputs, path: string | undefined): string | undefined {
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

/** Empty for a file that is missing or malformed, which is how the agent takes it. */
export function configOf(inputs: PodInputs): AgentConfig {
  try {
    // Bun's own parser, since warming up the library's is a twentieth of a rerun.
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
