import { existsSync, statSync } from 'node:fs';
import { delimiter, dirname, join, resolve } from 'node:path';
import { usageError } from '../engine/errors.ts';
import { readSimpleYaml } from '../engine/simple-yaml.ts';
import { isMap, type Values } from '../engine/values.ts';
import { clusterDirectory } from '../host/paths.ts';
import { UsersFile } from '../host/users-files.ts';
import { LIMITS, readUserFile, suggest, userText } from '../settings/input.ts';
import { type Context, type Entry, invalidEntry, readContext } from './context.ts';

export const K3S_KUBECONFIG = '/etc/rancher/k3s/k3s.yaml';

/** How to reach one cluster. Helm and kubectl get the same values, so they always use the same cluster as Slipway. */
export interface ClusterAccess {
  files: string[];
  /** The default is the current context of the files. */
  context?: string;
}

interface Kubeconfig {
  clusters: Entry[];
  users: Entry[];
  contexts: Entry[];
  currentContext: string;
}

/** The files that kubectl would read for a user with this home. */
export function kubeconfigFiles(home: string): string[] {
  const listed = (process.env.KUBECONFIG ?? '').split(delimiter).map((file) => file.trim());
  const files = listed.filter(Boolean).map((file) => resolve(file));
  return files.length > 0 ? [...new Set(files)] : [join(home, '.kube/config')];
}

/** Whether a distribution wrote this file for a cluster on this host. */
export function isLocalKubeconfig(file: string): boolean {
  return file === K3S_KUBECONFIG || dirname(dirname(file)) === dirname(clusterDirectory('any'));
}

/** A kubeconfig from a pipe, as with `--kubeconfig <(…)`, can be read only once, so it is cached. */
const piped = new Map<string, string>();

/** Whether a child process could read this file as Slipway did. */
export function isSharedWithChildren(file: string): boolean {
  return !piped.has(file) && !UsersFile.at(file);
}

/** Returns an empty text if the file does not exist. */
function readKubeconfig(file: string): string {
  const theirs = UsersFile.at(file);
  if (theirs) return userText(theirs.read() ?? Buffer.alloc(0), file, 'kubeconfig');
  if (!piped.has(file) && !existsSync(file)) return '';
  const text = piped.get(file) ?? readUserFile(file, 'kubeconfig', LIMITS.manifestBytes);
  if (!piped.has(file) && statSync(file).isFIFO()) piped.set(file, text);
  return text;
}

function isKubeconfig(config: unknown): config is Values {
  return isMap(config) && (config.kind || 'Config') === 'Config' && (config.apiVersion || 'v1') === 'v1';
}

/** As in kubectl, the last of several duplicate keys is used, and only the first YAML document is read. */
async function parseKubeconfig(text: string, file: string): Promise<Values> {
  const simple = readSimpleYaml(text);
  if (isKubeconfig(simple)) return simple;
  const [{ documentsIn }, { KUBE_YAML }] = await Promise.all([
    import('../engine/yaml-documents.ts'),
    import('../engine/yaml.ts'),
  ]);
  const [document] = documentsIn(text, `kubeconfig ${file}`, KUBE_YAML, LIMITS.depth);
  let config: unknown;
  try {
    const isValid = document?.errors.length === 0 && document.warnings.length === 0;
    if (isValid) config = document.toJS({ maxAliasCount: -1 }) ?? {};
  } catch {
    // The parser's message is discarded, because it quotes the file, which contains private keys.
  }
  if (isKubeconfig(config)) return config;
  // This parser throws a precise error, with the line number, for common mistakes such as a no-break space.
  (await import('../settings/yaml-file.ts')).parseUserYaml(text, `kubeconfig ${file}`);
  const fix = 'Check that this is the file that you meant, with `apiVersion: v1` and `kind: Config`.';
  throw usageError('file-invalid', `${file} is not a kubeconfig.`, fix);
}

/** Merges the files as kubectl does: the first definition of a name takes precedence, and missing files are ignored. */
export async function mergeKubeconfigs(files: string[]): Promise<Kubeconfig> {
  const merged: Kubeconfig = { clusters: [], users: [], contexts: [], currentContext: '' };
  for (const file of new Set(files)) {
    const text = readKubeconfig(file);
    if (!text.trim()) continue;
    const config = await parseKubeconfig(text, file);
    for (const kind of ['cluster', 'user', 'context'] as const) {
      for (const { name, [kind]: fields } of [config[`${kind}s`]].flat().filter(isMap))
        merged[`${kind}s`].push({ name: String(name ?? ''), fields: isMap(fields) ? fields : {}, file });
    }
    merged.currentContext ||= String(config['current-context'] ?? '');
  }
  return merged;
}

function findEntry(entries: Entry[], name: unknown): Entry | undefined {
  const [first, second] = entries.filter((entry) => entry.name === String(name ?? ''));
  if (first && first.file === second?.file) throw invalidEntry(first, 'is defined twice', 'Remove one of the two.');
  return first;
}

/** Loads the requested context from the merged files. Invalid entries of other contexts are ignored. */
export async function loadKubeconfig({ files, context }: ClusterAccess): Promise<Context> {
  const config = await mergeKubeconfigs(files);
  const wanted = context ?? config.currentContext;
  const found = findEntry(config.contexts, wanted);
  const cluster = found && findEntry(config.clusters, found.fields.cluster);
  if (cluster) {
    const user = findEntry(config.users, found.fields.user) ?? { name: '', fields: {}, file: found.file };
    return readContext(found, cluster, user);
  }

  const names = config.contexts.map(({ name }) => name);
  const where = files.join(', ');
  if (names.length === 0) {
    throw usageError(
      'no-kubeconfig',
      `There is no cluster in ${where}.`,
      'Run `slipway install` to create one, or pass a kubeconfig with --kubeconfig or KUBECONFIG.',
    );
  }
  throw usageError(
    'no-kubeconfig',
    wanted ? `${where} has no usable context ${wanted}.${suggest(wanted, names)}` : `${where} has no current context.`,
    `Choose one with --context: ${names.join(', ')}.`,
  );
}
