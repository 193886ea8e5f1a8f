// `kubectl` and `helm`: run the real tool against the target cluster. They take no lock, and never become root.

import { chmod, writeFile } from 'node:fs/promises';
import { delimiter, dirname, join, relative } from 'node:path';
import { keyOf, listRecords } from '../distros/records.ts';
import { usersKubectl } from '../distros/user-kubectl.ts';
import { cachePath, isIntact } from '../download/cache.ts';
import { ensureTool, findTool, toolArtifact } from '../download/tools.ts';
import type { Caller } from '../engine/caller.ts';
import { NOTHING_CHANGED, SlipwayError, usageError } from '../engine/errors.ts';
import { exists } from '../host/files.ts';
import { runInForeground } from '../host/foreground.ts';
import { cacheDirectory, isRoot, ROOT_CACHE } from '../host/paths.ts';
import { asUser, userBehindRoot } from '../host/user.ts';
import { bypassProxyFor, withoutHelmsCluster } from '../kube/child-kubeconfig.ts';
import { loadKubeconfig } from '../kube/kubeconfig.ts';
import { resolveSettings } from '../settings/resolve.ts';
import { type Aim, withAim } from '../target/aim.ts';
import { defaultKubeconfigs } from '../target/known.ts';
import { locateKnown } from '../target/name.ts';
import type { ClusterRef } from '../target/select.ts';
import type { Report } from './action.ts';

type ClientTool = 'kubectl' | 'helm';

const NAMES_A_CLUSTER = { kubectl: /^--(context|kubeconfig)(=|$)/, helm: /^--(kube-context|kubeconfig)(=|$)/ };

export const kubectl = (caller: Caller, args: string[]): Promise<Report> => runTool('kubectl', caller, args);
export const helm = (caller: Caller, args: string[]): Promise<Report> => runTool('helm', caller, args);

/** The arguments after `--` belong to another command. */
const toolArguments = (args: string[]): string[] => (args.includes('--') ? args.slice(0, args.indexOf('--')) : args);

const namesCluster = (tool: ClientTool, args: string[]): boolean =>
  toolArguments(args).some((word) => NAMES_A_CLUSTER[tool].test(word));

const editsKubeconfig = ([first, second = '']: string[]): boolean =>
  first === 'config' && /^(use|set|unset|delete|rename)/.test(second);

/** Chooses the kubeconfig for a command line: the target's, the user's own, or none. */
export function kubeconfigFor(tool: ClientTool, args: string[]): 'target' | 'own' | 'none' {
  const words = toolArguments(args);
  const [first = 'help'] = words;
  if (['help', 'completion'].includes(first) || words.includes('--help') || words.includes('-h')) return 'none';
  if (first === 'version' && (tool === 'helm' || words.includes('--client'))) return 'none';
  // The target's kubeconfig exists for only one command, so an edit to it would be lost.
  const edits = editsKubeconfig(words) && !words.includes('--current');
  return edits || namesCluster(tool, args) ? 'own' : 'target';
}

async function runTool(tool: ClientTool, caller: Caller, args: string[]): Promise<Report> {
  const wanted = kubeconfigFor(tool, args);
  if (wanted === 'own' && caller.sources.name?.source === 'flag' && namesCluster(tool, args)) {
    const message = `--name is ${caller.settings.name}, and the arguments of ${tool} also select a context or a kubeconfig.`;
    throw usageError('ambiguous-cluster', message, 'Pass only one of the two.');
  }
  const ref = wanted === 'target' ? await locateKnown(caller.settings) : undefined;
  const program = await obtainClient(tool, caller, ref);
  const start = (env: Record<string, string | undefined>, isUsers: boolean): Promise<number> => {
    caller.signal.throwIfAborted();
    // A user's kubeconfig may name a credential plugin, which root must not run.
    const user = isUsers && userBehindRoot();
    if (!user) return runInForeground([program, ...args], { ...process.env, ...env });
    const theirs = asUser(user, [program, ...args]);
    return runInForeground([theirs.command, ...theirs.args], { ...process.env, ...env, ...theirs.env });
  };
  return {
    async afterwards() {
      if (wanted === 'none') return start({ KUBECONFIG: '/dev/null' }, false);
      const { kubeconfig } = caller.settings;
      if (wanted === 'own')
        return start({ KUBECONFIG: kubeconfig ?? (await defaultKubeconfigs()).join(delimiter) }, true);
      return withAim(caller, ref, async (aim, directory) => {
        if (!aim.isUsers && editsKubeconfig(args)) {
          const message = `This command gets a temporary copy of the administrator's kubeconfig, so the edit would be lost. ${NOTHING_CHANGED}`;
          throw new SlipwayError('no-own-context', message, {
            fix: 'Pass --namespace with each command. Or run it without sudo, after `slipway install` has added a context to your kubeconfig.',
          });
        }
        // The tool still runs, because some of its commands do not need a cluster.
        if (aim.down) caller.warn('cluster.down', `${aim.down.message} ${aim.down.fix}`);
        if (!(await Promise.all(aim.access.files.map(exists))).includes(true))
          caller.warn(
            'cluster.none',
            `There is no cluster in ${aim.access.files.join(', ')}. \`slipway install\` creates one.`,
          );
        return start(await environmentFor(aim, ref, directory), aim.isUsers);
      });
    },
  };
}

async function environmentFor(
  { access, isUsers }: Aim,
  ref: ClusterRef | undefined,
  directory: string,
): Promise<Record<string, string | undefined>> {
  const files = [...access.files];
  if (access.context) {
    // The first file that sets a current context takes precedence. A flag cannot be used, because kubectl accepts no
    // flags before the name of a plugin.
    const first = join(directory, 'context');
    await writeFile(first, JSON.stringify({ apiVersion: 'v1', kind: 'Config', 'current-context': access.context }));
    if (isUsers && userBehindRoot()) await Promise.all([chmod(directory, 0o711), chmod(first, 0o644)]);
    files.unshift(first);
  }
  return {
    ...(ref && withoutHelmsCluster()),
    ...(ref && ref.type !== 'existing' && bypassProxyFor((await loadKubeconfig(access)).server)),
    KUBECONFIG: files.join(delimiter),
  };
}

/**
 * Returns the user's own binary, or else Slipway's, which is downloaded from the mirror that the cluster was created
 * with.
 */
export async function obtainClient(tool: ClientTool, caller: Caller, ref: ClusterRef | undefined): Promise<string> {
  const records = await listRecords();
  const record = records.find(({ cluster }) => ref && keyOf(cluster) === keyOf(ref)) ?? records[0];
  const settings = resolveSettings(caller.overrides, record?.settings);
  const found = (tool === 'kubectl' && !userBehindRoot() && usersKubectl()) || (await findTool(tool, settings));
  if (found) return found;

  // A k3s install leaves Helm in root's cache, and an offline host cannot download another copy.
  const { name, url } = toolArtifact(tool, settings);
  const ofRoot = join(ROOT_CACHE, relative(cacheDirectory(), dirname(cachePath(url))), tool);
  if (!isRoot() && Bun.which(ofRoot) && (await isIntact(ofRoot).catch(() => false))) return ofRoot;
  caller.note(`Downloading ${name}.`);
  return ensureTool(tool, settings, caller);
}
