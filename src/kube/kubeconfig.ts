import { existsSync } from 'node:fs';
import { delimiter, dirname, join, resolve } from 'node:path';
import type { KubeConfig } from '@kubernetes/client-node';
import { messageOf, usageError } from '../engine/errors.ts';
import { LIMITS, readUserFile, suggest } from '../settings/input.ts';

/** How to reach one cluster. Helm and kubectl are given the same, so that all three always mean the same one. */
export interface ClusterAccess {
  files: string[];
  /** The files' current context, when left out. */
  context?: string;
}

/** The files that kubectl would read for a user with this home. */
export function kubeconfigFiles(home: string): string[] {
  const listed = (process.env.KUBECONFIG ?? '').split(delimiter).map((file) => file.trim());
  const files = listed.filter(Boolean).map((file) => resolve(file));
  return files.length > 0 ? [...new Set(files)] : [join(home, '.kube/config')];
}

export function accessEnvironment({ files }: ClusterAccess): Record<string, string> {
  return { KUBECONFIG: files.join(delimiter) };
}

/** The files merged as kubectl merges them: the first to define a name wins, and missing files are passed over. */
export async function mergeKubeconfigs(files: string[]): Promise<KubeConfig> {
  const { KubeConfig } = await import('@kubernetes/client-node/dist/config.js');
  const merged = new KubeConfig();
  for (const file of files.filter((path) => existsSync(path))) {
    const text = readUserFile(file, 'kubeconfig', LIMITS.manifestBytes);
    if (!text.trim()) continue;
    const one = new KubeConfig();
    try {
      // Another cluster's broken entry is no reason to stop.
      one.loadFromString(text, { onInvalidEntry: 'filter' });
    } catch (error) {
      // This parser names the usual slips, such as a no-break space, with their line.
      (await import('../settings/yaml-file.ts')).parseUserYaml(text, `kubeconfig ${file}`);
      // Past its first line, the parser's message quotes the file, keys and all.
      const problem = messageOf(error).split('\n')[0];
      throw usageError('file-invalid', `The kubeconfig ${file} cannot be read: ${problem}`, 'Correct the YAML there.');
    }
    one.makePathsAbsolute(dirname(file));
    merged.clusters.push(...one.clusters);
    merged.users.push(...one.users);
    merged.contexts.push(...one.contexts);
    merged.currentContext ||= one.currentContext;
  }
  return merged;
}

/** The merged files with the wanted context current. */
export async function loadKubeconfig({ files, context }: ClusterAccess): Promise<KubeConfig> {
  const config = await mergeKubeconfigs(files);
  const wanted = context ?? config.currentContext;
  config.setCurrentContext(wanted);
  if (wanted && config.getContextObject(wanted) && config.getCurrentCluster()) return config;

  const names = config.contexts.map(({ name }) => name);
  const where = files.join(', ');
  if (names.length === 0) {
    throw usageError(
      'no-kubeconfig',
      `There is no cluster in ${where}.`,
      'Run `slipway install` to make one, or give its kubeconfig with --kubeconfig or KUBECONFIG.',
    );
  }
  throw usageError(
    'no-kubeconfig',
    wanted ? `${where} has no usable context ${wanted}.${suggest(wanted, names)}` : `${where} has no current context.`,
    `Choose one with --context: ${names.join(', ')}.`,
  );
}
