import { existsSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { delimiter, dirname, join, resolve } from 'node:path';
import type { Context, KubeConfig } from '@kubernetes/client-node';
import { messageOf, usageError } from '../engine/errors.ts';
import { inScratchFolder } from '../host/files.ts';
import { UsersFile } from '../host/users-files.ts';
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

/** Gives Helm or kubectl a KUBECONFIG for this cluster, with private copies in place of a user's own files. */
export async function withKubeconfig<T>(access: ClusterAccess, work: (files: string) => Promise<T>): Promise<T> {
  if (!access.files.some((file) => UsersFile.at(file))) return work(access.files.join(delimiter));
  const inUse = await findContext(access);
  return inScratchFolder(async (folder) => {
    const copies = access.files.map(async (file, index) => {
      if (!UsersFile.at(file)) return file;
      await writeFile(join(folder, `${index}.json`), await readKubeconfig(file, inUse), { mode: 0o600 });
      return join(folder, `${index}.json`);
    });
    return work((await Promise.all(copies)).join(delimiter));
  });
}

async function findContext({ files, context }: ClusterAccess): Promise<Context | undefined> {
  const config = await mergeKubeconfigs(files);
  return config.getContextObject(context ?? config.currentContext) ?? undefined;
}

/** Empty for a file that is missing. A user's own has credentials only for the context in use. */
async function readKubeconfig(file: string, inUse?: Context): Promise<string> {
  const theirs = UsersFile.at(file);
  if (theirs) return (await import('./users-kubeconfig.ts')).readUsersKubeconfig(theirs, inUse);
  return existsSync(file) ? readUserFile(file, 'kubeconfig', LIMITS.manifestBytes) : '';
}

/** The files merged as kubectl merges them: the first to define a name wins, and missing files are passed over. */
export async function mergeKubeconfigs(files: string[], inUse?: Context): Promise<KubeConfig> {
  const { KubeConfig } = await import('@kubernetes/client-node/dist/config.js');
  const merged = new KubeConfig();
  for (const file of files) {
    const text = await readKubeconfig(file, inUse);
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
  const inUse = files.some((file) => UsersFile.at(file)) ? await findContext({ files, context }) : undefined;
  const config = await mergeKubeconfigs(files, inUse);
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
