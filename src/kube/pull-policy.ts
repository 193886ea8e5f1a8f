import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { isMap } from '../engine/values.ts';
import type { ExecOptions } from '../host/exec.ts';
import { writeAtomically } from '../host/files.ts';
import { isLatest } from '../host/image-name.ts';
import { cacheDirectory } from '../host/paths.ts';
import { CRDS, type KubeObject } from './objects.ts';

export const CONTAINER_LISTS = ['containers', 'initContainers'];

/**
 * Changes the pull policy from Always to IfNotPresent, so that pods use the image on their node and contact no
 * registry.
 */
export function withoutPulls(objects: KubeObject[]): KubeObject[] {
  return objects.map((object) =>
    object.spec && object.kind !== CRDS.kind ? ({ ...object, spec: settled(object.spec) } as KubeObject) : object,
  );
}

export function alwaysPulls(objects: KubeObject[]): boolean {
  return !isDeepStrictEqual(withoutPulls(objects), objects);
}

function settled(value: unknown, isContainer = false): unknown {
  if (Array.isArray(value)) return value.map((each) => settled(each, isContainer));
  if (!isMap(value)) return value;
  const { image, imagePullPolicy } = value;
  // The default pull policy is Always when the tag is `latest` or is omitted.
  const isMoving = isContainer && typeof image === 'string' && isLatest(image);
  return {
    ...Object.fromEntries(
      Object.entries(value).map(([key, each]) => [key, settled(each, CONTAINER_LISTS.includes(key))]),
    ),
    ...((imagePullPolicy ? imagePullPolicy === 'Always' : isMoving) && { imagePullPolicy: 'IfNotPresent' }),
  };
}

const FILTER = ['bundle', 'filter'];
const PLUGIN = {
  apiVersion: 'v1',
  name: 'slipway',
  version: '1.0.0',
  type: 'postrenderer/v1',
  runtime: 'subprocess',
  // Helm splits the command at spaces before it expands variables, so a variable can contain a path with spaces.
  runtimeConfig: { platformCommand: [{ command: '$SLIPWAY_PROGRAM', args: FILTER }] },
};

/** Sets `slipway bundle filter` as Helm's post-renderer, because not every chart has a value for each pull policy. */
export async function pullFilter(helmMajor: number): Promise<{ argv: string[]; env: ExecOptions['env'] }> {
  const env = { SLIPWAY_CONFIG: undefined, SLIPWAY_PROGRAM: process.execPath };
  if (helmMajor < 4) {
    const args = FILTER.map((word) => `--post-renderer-args=${word}`);
    return { argv: [`--post-renderer=${process.execPath}`, ...args], env };
  }
  const plugins = join(cacheDirectory(), 'helm-plugins');
  await writeAtomically(join(plugins, PLUGIN.name, 'plugin.yaml'), JSON.stringify(PLUGIN));
  return { argv: [`--post-renderer=${PLUGIN.name}`], env: { ...env, HELM_PLUGINS: plugins } };
}
