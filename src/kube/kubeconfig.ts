import { existsSync, statSync } from 'node:fs';
import { delimiter, dirname, join, resolve } from 'node:path';
import { usageError } from '../engine/errors.ts';
import { isMap, type Values } from '../engine/values.ts';
import { clusterDirectory } from '../host/paths.ts';
import { UsersFile } from '../host/users-files.ts';
import { LIMITS, readUserFile, suggest, userText } from '../settings/input.ts';
import { type Context, type Entry, invalidEntry, readContext } from './context.ts';

export const K3S_KUBECONFIG = '/etc/rancher/k3s/k3s.yaml';

/** How to reach one cluster. Helm and kubectl are given the same, so that all three always mean the same one. */
export interface ClusterAccess {
  files: string[];
  /** The files' current context, when left out. */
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

/** What came through a pipe, as with `--kubeconfig <(…)`, can be read only once. */
const piped = new Map<string, string>();

/** Whether a child process could read this file as Slipway did. */
export function isSharedWithChildren(file: string): boolean {
  return !piped.has(file) && !UsersFile.at(file);
}

/** Empty for a file that is missing. */
function readKubeconfig(file: string): string {
  const theirs = UsersFile.at(file);
  if (theirs) return userText(theirs.read() ?? Buffer.alloc(0), file, 'kubeconfig');
  if (!piped.has(file) && !existsSync(file)) return '';
  const text = piped.get(file) ?? readUserFile(file, 'kubeconfig', LIMITS.manifestBytes);
  if (!piped.has(file) && statSync(file).isFIFO()) piped.set(file, text);
  return text;
}

/** As in kubectl, the last of a repeated key counts, and only the first document. */
async function parseKubeconfig(text: string, file: string): Promise<Values> {
  const [{ documentsIn }, { KUBE_YAML }] = await Promise.all([
    import('../engine/yaml-documents.ts'),
    import('../engine/yaml.ts'),
  ]);
  const [document] = documentsIn(text, `kubeconfig ${file}`, KUBE_YAML, LIMITS.depth);
  let config: unknown;
  try {
    const isSound = document?.errors.length === 0 && document.warnings.length === 0;
    if (isSound) config = document.toJS({ maxAliasCount: -1 }) ?? {};
  } catch {
    // The parser's message quotes the file, keys and all.
  }
  if (isMap(config) && (config.kind || 'Config') === 'Config' && (config.apiVersion || 'v1') === 'v1') return config;
  // This one names the usual slips, such as a no-break space, with their line.
  (await import('../settings/yaml-file.ts')).parseUserYaml(text, `kubeconfig ${file}`);
  const fix = 'Check that this is the file that you meant, with `apiVersion: v1` and `kind: Config`.';
  throw usageError('file-invalid', `${file} is not a kubeconfig.`, fix);
}

/** The files merged as kubectl merges them: the first to define a name wins, and missing files are passed over. */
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
  if (first && first.file === second?.file) throw invalidEntry(first, 'is given twice', 'Remove one of the two.');
  return first;
}

/** The wanted context of the merged files. Another context's broken entry is no reason to stop. */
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
      'Run `slipway install` to make one, or give its kubeconfig with --kubeconfig or KUBECONFIG.',
    );
  }
  throw usageError(
    'no-kubeconfig',
    wanted ? `${where} has no usable context ${wanted}.${suggest(wanted, names)}` : `${where} has no current context.`,
    `Choose one with --context: ${names.join(', ')}.`,
  );
}
